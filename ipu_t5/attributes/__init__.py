"""Attribute transfer: learning to rewrite text from one attribute to another, with no paired examples.

It plugs into `Model` in `config/plugins.py`, through four seams: an `Objective` and validation scorers (`training.py`),
a `Rewriter` (`rewriter.py`) and an `Evaluator` (`evaluation.py`). The recipes are `rewriting.py`, `infilling.py` and
`cycle.py`.
"""

"""Attribute transfer: learning to rewrite text from one attribute to another, with no paired examples.

It plugs into `Model` in `config/plugins.py`, through four seams: an `Objective` and validation scorers (`training.py`),
a `Rewriter` (`rewriting.py`) and an `Evaluator` (`evaluation.py`). The two recipes are `infilling.py` and `cycle.py`.
"""

"""Inference: loading a model, and predicting and scoring with it.

A text goes from `TextModel.predict` to `Inputs`, which reads it and applies the template, then to `ModelRunner`,
which tokenizes it, has the estimator's `Predictor` decode it, and turns the result back into text.
"""

"""Evaluating a model on Tasks."""

"""Evaluating a model on Tasks: their metrics, their output files, and an analysis of its errors."""

"""Optimizers: their settings, and updates that work on many tensors at a time."""

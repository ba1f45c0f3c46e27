"""Estimators: the only code that knows about devices."""

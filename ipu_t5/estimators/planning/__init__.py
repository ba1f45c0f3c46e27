"""Dividing a model into pipeline stages, for IPUs and clusters alike."""

"""Faster forms of the costly operations. Each computes what its plain form does, up to rounding."""

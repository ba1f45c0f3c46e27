"""Checks on data: text that is cut or that the vocabulary loses, and the report of `Model.check`."""

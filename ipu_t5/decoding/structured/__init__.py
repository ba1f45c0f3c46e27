"""Structured output: holding a search to `choices`, a `regex` or a `json_schema`."""

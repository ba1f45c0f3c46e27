"""Graphcore IPUs, through poptorch."""

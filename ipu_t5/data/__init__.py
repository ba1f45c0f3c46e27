"""Examples: from users' tables, public data sets and seqio Tasks.

seqio and TensorFlow cost seconds and most of a gigabyte, so only `seqio/` and `vocabularies.py` load them on import.
"""

"""Examples to train and evaluate on: from users' files, public data sets and seqio Tasks.

A user's file becomes batches in four steps:

1. `add_task.py` registers a seqio Task over its splits (`user_splits.py`).
2. `tables/` reads the file into pairs of text.
3. `seqio/data_sources.py` hands those to seqio, which tokenizes them.
4. `seqio/training_stream.py` mixes the Tasks' examples, and `packing.py` puts them in rows.

seqio and TensorFlow cost seconds and most of a gigabyte, so only `seqio/` and `vocabularies.py` load them on import.
"""

"""Examples to train and evaluate on: from users' files, public data sets and seqio Tasks.

The floors above see all of them through `protocol.py`. A user's file becomes batches in four steps:

1. `dataset.py` describes its splits, and `tables/` reads them into rows of text.
2. `table_task.py` leaves out the rows that `held_out.py` chooses, and shuffles and tokenizes the others.
3. `task_set.py` gives each Task of a Mixture its share.
4. `streams.py` draws the examples, and `packing.py` puts them in rows.

seqio and TensorFlow cost seconds and most of a gigabyte, and may not be installed. Only `seqio/` and `vocabularies.py`
load them on import.
"""

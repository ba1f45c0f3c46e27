"""Training: `job.py` sets up a call to `train`, and `loop.py` makes its steps, on any estimator.

Checkpointing, validation, progress and the user's callbacks are hooks of that loop.
"""

"""The training job: one loop for every estimator, with saving and reporting as hooks."""

"""The tests. Their folders mirror the packages of ipu_t5."""

import gc

# At the default of 700, the garbage collector takes about a quarter of the time of importing torch and TensorFlow.
gc.set_threshold(100_000)

"""Reading seqio Tasks, and the Tasks that this library makes. Importing these modules loads TensorFlow."""

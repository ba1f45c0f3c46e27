"""T5 1.0 and 1.1, and their loss. Tensors only: no files, gin or choice of device."""

"""Plain PyTorch, on one CPU or GPU."""

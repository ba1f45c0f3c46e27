"""Disk formats: a run's checkpoints and history, Transformers' and PEFT's folders, and Mesh's checkpoints."""

"""The layers that a network is built from. Tensors only: no files, gin or choice of device."""

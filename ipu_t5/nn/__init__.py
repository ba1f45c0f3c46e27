"""The layers that a network is built from, and the tensors that they take. No files, gin or choice of device."""

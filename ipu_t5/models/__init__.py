"""The T5 network, its loss and its costs, and changes to a trained one. No files, gin or choice of device."""

"""Using a model: loading it, and going from text to text."""

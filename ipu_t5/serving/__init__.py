"""`ipu-t5 serve`: a model behind OpenAI's routes, with continuous batching. It needs the extra `serve`."""

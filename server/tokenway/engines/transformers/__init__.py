"""transformers in this process, for machines without vLLM or a GPU."""

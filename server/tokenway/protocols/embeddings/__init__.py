"""Embeddings in OpenAI's shape, and reranking in the one that vLLM serves."""

"""Stock vLLM servers as replicas."""

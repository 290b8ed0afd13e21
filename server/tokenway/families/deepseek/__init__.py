"""DeepSeek's prompts and calls."""

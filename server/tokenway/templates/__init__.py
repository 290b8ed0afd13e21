"""Conversations to prompt text, one module per format."""

"""Derives declarations for a model that no built-in one fits. Its caller tests each of them."""

"""Grammars in the terms of xgrammar, the library that vLLM enforces them with."""

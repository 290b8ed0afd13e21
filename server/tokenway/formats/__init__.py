"""Which template, parsers and stop ids a model gets."""

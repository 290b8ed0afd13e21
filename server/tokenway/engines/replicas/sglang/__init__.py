"""SGLang as a replica."""

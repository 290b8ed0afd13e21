"""Rearranges a conversation that a template would refuse, or of which it would drop a part."""

"""Reads calls that stray from their format, and tells calls from examples."""

"""Served models, callers, quotas and usage: the one way in for every request."""

"""The way of a request, and the models, callers and quotas that it meets."""

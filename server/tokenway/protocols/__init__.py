"""The wire protocols: a request's body to a task, and events to a reply."""

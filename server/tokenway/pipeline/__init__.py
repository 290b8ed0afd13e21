"""From a request in neutral terms to a stream of events."""

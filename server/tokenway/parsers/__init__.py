"""Model output to events: a shared scanner, and one small module per format."""

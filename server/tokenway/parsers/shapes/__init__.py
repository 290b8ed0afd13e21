"""One reader and one grammar for each shape that calls can have."""

"""Plain types and small tools that every other package may use."""

"""What is particular to one family of models."""

"""The `tokenway` command."""

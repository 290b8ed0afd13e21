"""The `tokenway` command."""

from tokenway.cli.main import main

__all__ = ["main"]

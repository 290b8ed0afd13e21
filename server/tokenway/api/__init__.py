"""The wire protocols and the HTTP application."""

"""The server: its process, its socket and its routes. Nothing else knows HTTP."""

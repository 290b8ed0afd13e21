"""Which replica, and which of its data-parallel ranks, gets a request."""

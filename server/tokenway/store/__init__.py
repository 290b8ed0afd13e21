"""What outlives a request, and what workers and gateways share."""

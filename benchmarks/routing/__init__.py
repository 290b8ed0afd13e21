"""How much prefill a fleet computes under a router, and how evenly its replicas work."""

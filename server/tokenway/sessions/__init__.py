"""Recorded sessions: every call's exact ids, kept in the store and read as trajectories."""

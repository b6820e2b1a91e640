"""The memory hypernetwork."""

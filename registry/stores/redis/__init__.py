"""The state on a Redis server."""

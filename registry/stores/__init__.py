"""The state that processes share: one contract, on SQLite or Redis."""

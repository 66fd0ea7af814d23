"""Answers a repeated request from the state store."""

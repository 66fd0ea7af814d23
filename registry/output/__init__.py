"""Finds and validates the JSON in an answer."""

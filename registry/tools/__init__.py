"""Describes functions as tools, and runs them for a model."""

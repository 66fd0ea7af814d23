"""Gives a tier to a request that names none."""

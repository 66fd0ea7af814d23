"""The one attempt loop, and the work that it tries on each candidate."""

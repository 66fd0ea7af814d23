"""Code that runs around each call: the chain, and the advisors that ship with modelreg."""

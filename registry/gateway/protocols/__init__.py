"""The HTTP protocols that clients speak. Each reads a request and words an answer, and does no I/O."""

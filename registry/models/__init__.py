"""Which models exist and where they run: the registry, and the snapshot that a reload replaces."""

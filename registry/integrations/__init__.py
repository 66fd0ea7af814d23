"""modelreg inside other libraries. Each module imports its own library, and nothing imports these."""

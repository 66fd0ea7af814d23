"""One status for each model, tier and budget, from what calls and health checks really met."""

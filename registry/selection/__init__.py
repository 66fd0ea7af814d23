"""Which models a request may use, and in what order: the strategy, the plan and the guards."""

"""From a name and budgets to a chain that is ready to run."""

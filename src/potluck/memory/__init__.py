"""The budget, the tiers, the pager and spilling."""

"""DiLoCo with untrusted volunteers: each takes inner steps alone, and a host takes an outer step on their updates."""

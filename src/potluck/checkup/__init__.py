"""`doctor --check`: trying potluck on tiny models, on the devices of the machine that it is installed on."""

"""Update files, and merging them with no network."""

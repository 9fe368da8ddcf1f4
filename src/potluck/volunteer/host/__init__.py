"""The organiser's side of a run with volunteers."""

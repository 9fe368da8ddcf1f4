"""Arithmetic on weights in the formats that they are stored in."""

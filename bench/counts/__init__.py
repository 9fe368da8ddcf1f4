"""Launches, waits and bytes, counted on a stand-in for a card. Run it with `make counts`."""

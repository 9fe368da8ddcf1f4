"""Benchmarks beside other tools. Run them with `make bench`."""

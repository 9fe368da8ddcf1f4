"""Benchmarks beside other tools. Run them with `make bench`."""

import os

# A repeated prompt would be found on disk, and not computed. The benchmark of that cache gives its size itself.
os.environ["POTLUCK_PREFIX_CACHE"] = "off"

"""Cases that `make test` leaves to `make test-sweeps`, as others in the same list take the same code."""

import pytest


def sampled(cases, is_quick):
    """Parameters for pytest, of which those that are not quick are marked. A tuple is one case's arguments."""
    arguments = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*one, marks=() if is_quick(*one) else pytest.mark.sweep) for one in arguments]

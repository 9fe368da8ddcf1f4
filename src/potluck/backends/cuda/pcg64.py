"""numpy's PCG64 in a form that gives any number of a stream at once, so that a card can make them in parallel.

Each step is state = state * A + increment, modulo 2**128, so each increase is A times the one before. After n steps
the state has grown by (1 + A + ... + A**(n - 1)) times the first increase. That factor is the *jump*.
"""

from collections.abc import Iterable

import numpy as np
import torch

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 1 << 128


def jumps(count: int) -> torch.Tensor:
    """(count, 2): the jump to each of a stream's first numbers."""
    found = [1]
    while len(found) < count:
        found.append((found[-1] * _MULTIPLIER + 1) % _MODULUS)
    return _halves(found)


def streams(generators: Iterable[np.random.Generator]) -> torch.Tensor:
    """(2 * generators, 2): the state of each, and its first increase."""
    numbers = []
    for generator in generators:
        fields = generator.bit_generator.state["state"]
        numbers += [fields["state"], (fields["state"] * (_MULTIPLIER - 1) + fields["inc"]) % _MODULUS]
    return _halves(numbers)


def _halves(numbers: Iterable[int]) -> torch.Tensor:
    """Each number's low and high 64 bits."""
    packed = bytearray().join(number.to_bytes(16, "little") for number in numbers)
    return torch.frombuffer(packed, dtype=torch.int64).view(-1, 2)

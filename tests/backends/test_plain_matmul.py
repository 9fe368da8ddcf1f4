"""What a matmul in plain torch asks of a card that has no Triton."""

import pytest
import torch

from bench.counts.card import StandIn
from bench.counts.operations import counting
from bench.counts.tally import Tally
from potluck.formats import BF16, NF4, Q4_0, Q4_K, Q6_K, Q8_0

SIZE = 1024
LIMITS = {BF16: (1, 2.1), Q8_0: (3, 5.5), Q4_0: (5, 7.5), Q4_K: (11, 8.2), Q6_K: (10, 17.5), NF4: (4, 21)}


@pytest.mark.parametrize("format", LIMITS, ids=lambda format: format.name)
def test_a_tile_takes_few_launches_and_bytes_and_no_wait(format):
    card, (launches, bytes_a_weight) = StandIn(triton=False), LIMITS[format]
    with counting(card):
        x = torch.empty(3, SIZE, dtype=torch.bfloat16, device=card.device)
        data = torch.empty(format.size_bytes(SIZE * SIZE), dtype=torch.uint8, device=card.device)
        for _ in range(2):  # the first uploads constants
            card.tally = Tally()
            card.matmul(x, 2 * SIZE, SIZE).add(data, format, SIZE, SIZE)
    assert card.tally.launches.total() <= launches
    assert card.tally.card_bytes.total() <= bytes_a_weight * SIZE * SIZE
    assert not card.tally.waits

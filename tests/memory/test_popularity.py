from pathlib import Path

from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import F32
from potluck.memory.popularity import Policy, Popularity
from potluck.memory.tiles import cut


def test_the_least_used_tile_is_evicted_unless_it_is_busy():
    cold, warm, hot = cut([StoredTensor("w", (3, 1024), F32, Path("weights"), 0)], 4096).tiles
    popularity = Popularity(lambda: [cold, warm], lambda tile: tile.stored.size_bytes, Policy(0.5, 1.0, 64))
    popularity.record([(warm, 0.2), (hot, 1.0)])
    assert popularity.displaced_by(hot, busy=lambda tile: False) is cold
    popularity.residents_changed()
    assert popularity.displaced_by(hot, busy=lambda tile: tile is cold) is warm

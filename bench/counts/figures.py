"""The figures of each row, as means over its tokens or steps, and the most that they should be."""

from collections.abc import Callable

from bench.counts.rows import Counted

TARGETS = {
    "dense": {"launches": 400, "waits": 1, "bytes on the card, in weights": 1.15},
    "mixture": {"launches": 1000, "waits": 1},
    "split": {"waits a layer": 1, "experts that crossed to be used once": 0},
    "lora": {"launches": 6000},
}


def figures(name: str, counted: Counted, layers: int) -> dict[str, float]:
    def mean(figure: Callable) -> float:
        return sum(map(figure, counted.tallies)) / len(counted.tallies)

    card_bytes = mean(lambda tally: tally.card_bytes.total())
    found = {
        "launches": mean(lambda tally: tally.launches.total()),
        "calls from the host, with graphs": mean(lambda tally: tally.host_calls),
        "graph replays": mean(lambda tally: tally.replays),
        "waits": mean(lambda tally: tally.waits.total()),
        "GB on the card": card_bytes / 1e9,
        "bytes on the card, in weights": card_bytes / counted.weights_bytes,
        "MB across PCIe": mean(lambda tally: tally.link_bytes.total()) / 1e6,
    }
    if counted.peak_bytes:
        found["MiB of tensors on the card, at most"] = counted.peak_bytes / 2**20
    if name == "split":
        crossings, tokens = counted.crossings, len(counted.tallies)
        size_bytes = sum(one.size_bytes for one in crossings)
        found |= {
            "waits a layer": (found["waits"] - 1) / layers,  # beside the wait for the token
            "tokens with more than one wait a layer": sum(one.waits.total() > layers + 1 for one in counted.tallies),
            "share of chosen experts on the card": counted.share_on_card,
            "MB of experts across PCIe": size_bytes / tokens / 1e6,
            "mean uses of those": sum(one.uses * one.size_bytes for one in crossings) / max(1, size_bytes),
            "experts that crossed to be used once": len({one.expert for one in crossings if one.uses <= 1}) / tokens,
        }
    return found

"""The bytes that a Triton kernel moves. That is the size of its operands, unless it has a rule here."""

from collections.abc import Mapping
from typing import Any

import torch

from bench.counts.experts import Experts
from bench.counts.values import held, touched_bytes

Arguments = Mapping[str, Any]


def run(name: str, arguments: Arguments, experts: Experts | None) -> int:
    """Make up what the host will read of the kernel's results, and return its bytes."""
    if name == "_route":
        assert experts
        held(arguments["ids"]).copy_(experts.route(len(arguments["ids"])))
    if name in _RULES:
        return _RULES[name](arguments)
    if "addresses" in arguments or "pages" in arguments:
        raise NotImplementedError(f"{name} goes through a table of addresses, so it needs a rule in {__name__}")
    return _operands_bytes(arguments)


def _operands_bytes(arguments: Arguments, *but: str) -> int:
    tensors = {id(one): one for name, one in arguments.items() if isinstance(one, torch.Tensor) and name not in but}
    return sum(map(touched_bytes, tensors.values()))


def _multiply_experts(arguments: Arguments) -> int:
    """Each tile of each chosen expert that is on the card, once."""
    chosen = held(arguments["addresses"])[held(arguments["ids"]).unique()]
    tile_bytes = arguments["rows"] * arguments["columns"] * arguments["BYTES"] // 256
    return _operands_bytes(arguments, "addresses") + int(chosen.count_nonzero()) * tile_bytes


def _attend(arguments: Arguments) -> int:
    """The keys and values of the whole context, once."""
    from potluck.backends.paging import SLOT

    context = int(held(arguments["plan"])[:, SLOT].max()) + 1
    row_bytes = 2 * arguments["GROUPS"] * arguments["SIZE"] * arguments["query"].itemsize
    out = ["out"] if arguments["partials"] is not None else []
    return _operands_bytes(arguments, "pages", "tree", *out) + context * row_bytes


def _rotate_and_store(arguments: Arguments) -> int:
    return _operands_bytes(arguments, "pages") + touched_bytes(arguments["qkv"])


def _move_rows(arguments: Arguments) -> int:
    return arguments["moves"].numel() * arguments["row_words"] * 2


_RULES = {
    "multiply_experts": _multiply_experts,
    "attend": _attend,
    "rotate_and_store": _rotate_and_store,
    "move_rows": _move_rows,
}

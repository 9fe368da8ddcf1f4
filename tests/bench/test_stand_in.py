"""The stand-in counts small programs whose launches, waits and bytes on CUDA are known."""

import pytest
import torch

from bench.counts.card import StandIn
from bench.counts.experts import Experts
from bench.counts.operations import counting
from bench.shapes import LLAMA_8B, QWEN_30B, SMALL_QWEN, lay_out_gguf

PROGRAMS = {  # on x, which is (4, 8) and float32: launches, waits, bytes on the card, and bytes across PCIe
    "views": (lambda card, x: x.T[1:].reshape(7, 4).to(card.device).new_empty(3), (0, 0, 0, 0)),
    "arithmetic": (lambda card, x: x + x[:1].expand(4, 8), (1, 0, 128 + 32 + 128, 0)),
    "a hidden copy": (lambda card, x: x.T.reshape(32), (1, 0, 256, 0)),
    "a linear layer": (lambda card, x: torch.nn.functional.linear(x, x), (1, 0, 128 + 128 + 64, 0)),
    "item": (lambda card, x: x[0, 0].item(), (1, 1, 0, 4)),
    "tolist": (lambda card, x: x.tolist(), (1, 1, 0, 128)),
    "a list": (lambda card, x: torch.tensor([1, 2], device=card.device), (1, 1, 0, 16)),
    "a list of rows": (lambda card, x: x[[0, 2]], (2, 1, 16 + 2 * 64, 16)),
    "pageable RAM": (lambda card, x: x.copy_(torch.ones(4, 8), non_blocking=True), (1, 1, 0, 128)),
    "upload": (lambda card, x: card.upload(torch.ones(4, 8), x), (1, 0, 0, 128)),
    "download": (lambda card, x: card.download(x[0], card.staging(32).view(torch.float32)), (1, 0, 0, 32)),
    "nonzero": (lambda card, x: x.nonzero(), (1, 1, 128, 0)),
    "a mark that has passed": (
        lambda card, x: [card.host_waits(mark) for mark in [card.mark_compute()] * 2],
        (0, 1, 0, 0),
    ),
}


def totals(card):
    tally = card.tally
    return tuple(one.total() for one in (tally.launches, tally.waits, tally.card_bytes, tally.link_bytes))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_counted(name, mode):
    card, (program, expected) = StandIn(triton=False), PROGRAMS[name]
    with mode(), counting(card):
        program(card, torch.empty(4, 8, device=card.device))
    assert totals(card) == expected


def test_mixing_devices_is_refused():
    card = StandIn(triton=False)
    with counting(card), pytest.raises(RuntimeError, match="same device"):
        torch.empty(3, device=card.device) @ torch.ones(3)


def test_a_graph_counts_when_it_is_replayed_and_cannot_wait():
    card = StandIn(triton=False)
    with counting(card):
        count = card.upload(torch.tensor([5]))
        replay = card.capture(lambda: count.add_(1).mul_(2))
        replay()
        replay()
        assert (card.tally.launches.total(), card.tally.host_calls) == (5, 3)
        assert count.item() == 26
        with pytest.raises(RuntimeError, match="capturing"):
            card.capture(count.item)


def test_an_expert_is_used_for_as_long_as_the_card_holds_it(tmp_path):
    tensors = lay_out_gguf(tmp_path / "model.gguf", SMALL_QWEN)
    stored = next(one for one in tensors if one.name == "blk.0.ffn_up_exps.weight").item(3)
    experts = Experts(SMALL_QWEN, tensors)
    card = StandIn(experts=experts, triton=False)
    with counting(card):
        in_ram, staging = torch.empty(stored.size_bytes, dtype=torch.uint8), card.staging(stored.size_bytes)
        experts.note_read(stored.offset, in_ram.data_ptr(), stored.size_bytes)
        slot = card.upload(staging.copy_(in_ram))
        chosen = int((experts.route(100) == 3).sum())
        card.upload(torch.empty_like(in_ram), slot)
        for _ in range(SMALL_QWEN.layers):
            experts.route(100)
    assert chosen > 1
    assert [(one.expert, one.size_bytes, one.uses) for one in experts.crossings] == [
        ((0, 3), stored.size_bytes, chosen)
    ]


@pytest.mark.parametrize(("shape", "published_gb"), [(LLAMA_8B, 4.92), (QWEN_30B, 18.56)])
def test_the_files_are_as_large_as_the_published_ones(tmp_path, shape, published_gb):
    lay_out_gguf(tmp_path / "model.gguf", shape)
    assert (tmp_path / "model.gguf").stat().st_size / 1e9 == pytest.approx(published_gb, abs=0.01)

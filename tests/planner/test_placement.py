from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.formats import BF16
from potluck.planner.cost import Disk, Hardware, Processor
from potluck.planner.decide import Draft, Span, Workload, decide, place
from potluck.planner.model_info import LayerInfo, ModelInfo

GB = 10**9
LAYER = LayerInfo(GB, GB, 0)
SHAPE = ModelInfo((LAYER,) * 20, LAYER, format=BF16, row_bytes=1, token_bytes=1, kv_bytes=0, vocabulary=1)
CPU = Processor(room_bytes=64 * GB, memory_rate=50 * GB, flops=5e11, link_rate=3 * GB)


def card(gigabytes, memory_rate=500 * GB, link_rate=12 * GB):
    return Processor(gigabytes * GB, memory_rate, 5e13, link_rate)


def test_a_model_that_fits_goes_to_the_fastest_card_alone():
    assert place(SHAPE, CPU, [card(24), card(24, 900 * GB)], Workload()) == [Span(range(20), 1)]


def test_cards_form_a_pipeline_with_the_head_on_the_fastest():
    assert place(SHAPE, CPU, [card(12, 900 * GB), card(12)], Workload()) == [Span(range(9), 1), Span(range(9, 20), 0)]


def test_for_decoding_ram_beats_the_link():
    assert place(SHAPE, CPU, [card(8)], Workload()) == [Span(range(13), None), Span(range(13, 20), 0)]


def test_for_a_long_prompt_the_link_beats_the_cpu():
    assert place(SHAPE, CPU, [card(8)], Workload(8000, 20)) == [Span(range(20), 0)]


def test_when_the_disk_sets_the_pace_anyway_the_card_takes_everything():
    assert place(SHAPE, Processor(2 * GB, 50 * GB, 5e11, 3 * GB), [card(8)], Workload()) == [Span(range(20), 0)]


def test_a_card_that_is_slower_than_ram_takes_only_what_would_be_paged():
    slow = card(12, memory_rate=20 * GB)
    assert place(SHAPE, CPU, [slow], Workload(1, 256)) == [Span(range(20), None)]
    small = Processor(14 * GB, 50 * GB, 5e11, 3 * GB)
    assert place(SHAPE, small, [slow], Workload(1, 256)) == [Span(range(14), None), Span(range(14, 20), 0)]


def test_the_card_with_the_better_link_streams():
    cards = [card(4, 900 * GB, link_rate=GB), card(4)]
    assert place(SHAPE, CPU, cards, Workload(8000, 1)) == [Span(range(17), 1), Span(range(17, 20), 0)]


@given(
    st.lists(st.builds(card, st.integers(0, 30), st.integers(GB, 1000 * GB), st.integers(GB, 90 * GB)), max_size=4),
    st.builds(Workload, st.integers(1, 10**4), st.integers(1, 10**3)),
)
def test_every_layer_has_one_placement_and_every_processor_at_most_one(cards, workload):
    spans = place(SHAPE, CPU, cards, workload)
    assert [layer for span in spans for layer in span.layers] == list(range(20))
    assert len({span.card for span in spans}) == len(spans)


COPY = Draft(None, replace(SHAPE, layers=(LayerInfo(GB // 4, GB // 4, 0),) * 20))
SMALL = Draft("small", replace(SHAPE, layers=()))


@pytest.mark.parametrize(
    ("info", "ram_gb", "cards", "new_tokens", "expected"),
    [
        (SHAPE, 10, (), 256, COPY),
        (SHAPE, 7, (), 256, SMALL),
        (SHAPE, 1.2, (), 256, None),
        (SHAPE, 30, (), 256, None),
        (SHAPE, 10, (), 7, None),
        (SHAPE, 10, (card(8),), 256, SMALL),
        (SHAPE, 10, (card(24),), 256, None),
        (replace(SHAPE, layers=()), 30, (), 256, SMALL),
    ],
    ids=["copy fits", "only small fits", "no room", "resident", "short", "card", "resident on a card", "pool"],
)
def test_the_first_draft_that_fits_and_pays_is_taken(info, ram_gb, cards, new_tokens, expected):
    hardware = Hardware(replace(CPU, room_bytes=int(ram_gb * GB)), cards, Disk(GB, GB), bool(cards))
    workload = Workload(1, new_tokens)
    assert decide(info, hardware, workload, [COPY, SMALL]).draft == expected
    assert decide(info, hardware, workload, [replace(SMALL, required=True)]).draft.name == "small"

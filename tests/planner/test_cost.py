from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.formats import BF16
from potluck.planner.cost import Disk, Hardware, Load, Processor, pass_cost
from potluck.planner.decide import Draft, Workload, decide
from potluck.planner.forecast import forecast
from potluck.planner.model_info import LayerInfo, ModelInfo
from potluck.planner.pool import Offer, PoolModel, assign, assign_alike
from potluck.units import MIB

GB = 10**9
DENSE = ModelInfo((LayerInfo(GB, GB, 0),) * 20, LayerInfo(0, 0, 0), BF16, 1, 1, 0, 1, 64)
MIXTURE = replace(DENSE, layers=(LayerInfo(GB, GB // 5, 0, expert_bytes=GB * 9 // 10),) * 20)
CPU, CARD = Processor(64 * GB, 50 * GB, 5e11, GB, 0), Processor(30 * GB, 500 * GB, 5e13, 10 * GB, 0)


def cost(cpu=CPU, card=None, tokens=1, info=DENSE):
    return pass_cost(Load.of(info, info.layers, 0), cpu, card, tokens)


@pytest.mark.parametrize(
    ("found", "link", "seconds"),
    [
        (cost(), "ram", 20 / 50),
        (cost(tokens=1000), "compute", 2 * 1e10 * 1000 / 5e11),
        (cost(replace(CPU, room_bytes=5 * GB)), "disk", 15),
        (cost(card=CARD), "vram", 20 / 500),
        (cost(card=replace(CARD, room_bytes=8 * GB)), "pcie", 12 / 10),
        (cost(replace(CPU, room_bytes=5 * GB), replace(CARD, room_bytes=8 * GB)), "disk", 7),
        (cost(replace(CPU, room_bytes=2 * GB), info=MIXTURE), "disk", 18 / 9),
        (cost(replace(CPU, room_bytes=2 * GB), tokens=100, info=MIXTURE), "disk", 18),
    ],
    ids=range(8),
)
def test_a_pass_takes_about_the_time_of_its_slowest_link(found, link, seconds):
    assert (found.limited_by, found.seconds) == (link, pytest.approx(seconds, rel=0.02))


def planned(info, ram_gb, context, cards=(), draft=None, draft_cpu=None):
    hardware = Hardware(replace(CPU, room_bytes=int(ram_gb * GB)), tuple(cards), Disk(GB, GB), bool(cards))
    plan = decide(info, hardware, Workload(context // 2, context // 2), [draft] if draft else [])
    return forecast(info, plan, context, draft_cpu)


@given(st.floats(1, 30), st.lists(st.integers(2, 24), max_size=2), st.integers(2, 10**5))
def test_every_weight_has_one_place(ram_gb, cards_gb, context):
    cards = [replace(CARD, room_bytes=size * GB) for size in cards_gb]
    places = planned(replace(DENSE, kv_bytes=4096), ram_gb, context, cards).places
    assert sum(places.values()) == pytest.approx(20 * GB)
    assert places.get("ram", 0) <= ram_gb * GB
    assert places.get("vram", 0) <= sum(cards_gb) * GB


@given(st.floats(1, 30), st.floats(2, 30), st.lists(st.integers(2, 24), max_size=2), st.integers(2, 10**5))
def test_more_ram_makes_the_workload_no_slower(ram_gb, more_gb, cards_gb, context):
    """With a card, a token alone may be slower: layers are placed for the prompt too.

    The tile size is pinned. More RAM would make tiles larger, and their buffers can push a layer off a card.
    """
    cards = [replace(CARD, room_bytes=size * GB) for size in cards_gb]
    info = replace(DENSE, kv_bytes=4096, row_bytes=(128 if cards else 16) * MIB)
    less, more = (planned(info, size, context, cards) for size in (ram_gb, ram_gb + more_gb))
    assert (more.token + more.prompt_token).seconds <= (less.token + less.prompt_token).seconds * 1.001


def test_a_draft_pays_for_its_room_and_its_time():
    draft = Draft("small", replace(DENSE, layers=DENSE.layers[:1]), required=True)
    plain, helped = planned(DENSE, 8, 64), planned(DENSE, 8, 64, draft=draft)
    slow = planned(DENSE, 8, 64, draft=draft, draft_cpu=replace(CPU, memory_rate=GB / 99))
    assert helped.places["disk"] == pytest.approx(plain.places["disk"] + GB, rel=0.01)
    assert plain.token.seconds / 5 < helped.token.seconds < plain.token.seconds / 4
    assert plain.token.seconds < slow.token.seconds


@pytest.mark.parametrize(("room_gb", "round_trip_s"), [(30, 0.2), (5.1, 0.2), (2.1, 0.01), (30, 0.001)])
def test_a_described_pool_is_shared_out_as_a_host_would(room_gb, round_trip_s):
    offer = Offer(((int(room_gb * GB), 2e10),), 1e9, 100 * GB, round_trip_s, 1e8)
    real = assign(PoolModel(DENSE, [GB] * 20), [offer] * 5)
    assert max(map(len, assign_alike(DENSE, offer, 5))) == max(map(len, real))

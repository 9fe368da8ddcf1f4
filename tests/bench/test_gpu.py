"""What `make gpu` does without a card: its models, its time limits and its report."""

import sys
from dataclasses import replace

import pytest
import torch

from bench import routing
from bench.gpu import logits, models, running, schedule, summary
from bench.gpu.running import Outcome
from bench.gpu.setting import Row
from bench.shapes import SMALL_QWEN


def test_a_random_mixture_is_routed_as_unevenly_as_granite(tmp_path):
    row = Row(replace(SMALL_QWEN, layers=1, experts=32, top_k=2, vocabulary=2048), is_gguf=True)
    model = logits.stock_model(models.write(row, tmp_path), row, torch.device("cpu"), torch.float32)
    with torch.inference_mode():
        (router,) = model(torch.arange(2048).view(16, -1), output_router_logits=True).router_logits
    share = routing.busiest_share(router.topk(2).indices, 32, 0.25)
    assert share == pytest.approx(routing.BUSIEST_QUARTER, abs=0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="parts run in process groups")
@pytest.mark.parametrize(
    ("ending", "limit_s", "problem"), [("exec sleep 60", 1, "stopped after 1 s"), ("exit 3", 60, "exit status 3")]
)
def test_a_part_that_fails_keeps_its_figures(tmp_path, ending, limit_s, problem):
    file = tmp_path / "part.jsonl"
    script = f"""echo '{{"load_s": 2}}' > "$0"; {ending}"""
    outcome = running.run(["sh", "-c", script, file], {}, limit_s, file)
    assert (outcome.problem, outcome.figures) == (problem, {"load_s": 2})
    assert outcome.seconds < 30


def test_every_row_gets_time_though_all_before_it_hang():
    names = schedule.with_needs(schedule.PARTS)
    left_s = schedule.TOTAL_S - max(schedule.limit_s(name, names, schedule.TOTAL_S) for name in schedule.TOGETHER)
    for name in schedule.IN_TURN:
        limit_s = schedule.limit_s(name, names, left_s)
        assert limit_s >= 20
        left_s -= limit_s
    assert left_s >= 0
    assert schedule.TOTAL_S < 8 * 60


def test_a_row_brings_the_parts_that_it_needs():
    assert schedule.with_needs(["split"]) == ["write-split", "rates", "split"]


def test_the_report_puts_speeds_beside_limits_whatever_has_failed():
    rates = {"machine": "a card", "memory_rate": 1000e9, "link_rate": 20e9, "ram_rate": 50e9, "flops": 1e14}
    text = summary.tables(
        {
            "rates": Outcome(None, 1, rates),
            "q4": Outcome(None, 1, {"token_bytes": 5e9, "absent_bytes": 0, "tokens_per_s": 120}),
            "bf16": Outcome("exit status 1", 1, {"token_bytes": 16e9, "absent_bytes": 0}, "Traceback\nOSError: no"),
            "streamed": Outcome(None, 1, {"token_bytes": 16e9, "absent_bytes": 10e9, "tokens_per_s": 1.5}),
        }
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["8B Q4_K_M, resident", "120", "200", "60% (target 50%) of the limit"] in rows
    assert ["8B bf16, resident", "-", "62.50", "-"] in rows
    assert ["8B bf16, --vram 6GiB", "1.50", "2.00", "75% (target 85%, MISSED) of the limit; -"] in rows
    assert ["bf16", "1 s", "FAILED, exit status 1: OSError: no"] in rows

"""The host's loop over the rounds, and what its user is told and given after each."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from potluck.cache import write_whole
from potluck.errors import PotluckError
from potluck.training.folder import PLOT_FILE
from potluck.training.metrics import Metrics
from potluck.units import counted
from potluck.volunteer.host import gaps
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.hosted_run import HostedRun
from potluck.volunteer.host.merger import Merger

_LEDGER_FILE, _LEDGER_VERSION = "ledger.json", 1
_NOTE_EVERY_S, _PUBLISH_EVERY_S = 10.0, 5.0
_MOST_WASTED = 8  # rounds in a row. More than MOST_STRIKES, so that a lone vandal is dropped first
_UNDONE = "a round made the model much worse, and was undone. If that goes on, --lr is too high."


def merge_rounds(hosted: HostedRun, coordinator: Coordinator, merger: Merger, metrics: Metrics) -> None:
    callbacks, out = hosted.run.request.callbacks, hosted.run.request.folder.path
    note, rounds = callbacks.note, coordinator.state.rounds
    if rounds.version:
        note(f"Going on after round {rounds.version:,}.")
    else:
        note(f"Waiting for {counted(coordinator.terms.wait_for, 'volunteer')}.")
    noted_at, publish_at, told = -_NOTE_EVERY_S, 0.0, {""}
    wasted: list[Mapping[str, int]] = []  # the refusals of each round since the model last changed
    while not rounds.ended:
        try:
            line = merger.next_round()
        except KeyboardInterrupt:
            note(f"Stopped after round {rounds.version:,}. The same command goes on, and volunteers wait.")
            raise
        coordinator.held_out_loss = line["held_out_loss"]
        callbacks.round(line)
        now = time.monotonic()
        if "undone" in line["refused"]:
            callbacks.warn(_UNDONE)
        with coordinator.lock:
            gap = (gaps.describe_untrained if rounds.ended else gaps.describe_gap)(rounds, coordinator.terms.units)
        if gap not in told:
            told.add(gap)
            callbacks.warn(gap)
        if line["refused"] or rounds.ended or now > noted_at + _NOTE_EVERY_S:
            noted_at = now
            note(_describe(line, rounds.expected))
        if line["updates"]:
            wasted.clear()
        elif line["refused"]:
            wasted.append(line["refused"])
        if len(wasted) >= _MOST_WASTED:
            hosted.publish(rounds.version)
            raise PotluckError(_explain_waste(wasted, out))
        if now > publish_at and not rounds.ended:  # so that it takes a twentieth of the time at most
            hosted.publish(rounds.version)
            publish_at = now + max(_PUBLISH_EVERY_S, 20 * (time.monotonic() - now))
            write_whole(out / PLOT_FILE, metrics.plot())
    members = [one.model_dump(exclude={"state", "slice"}) for one in coordinator.ledger().members]
    write_whole(out / _LEDGER_FILE, json.dumps({"version": _LEDGER_VERSION, "members": members}, indent=2) + "\n")
    write_whole(out / PLOT_FILE, metrics.plot())


def _explain_waste(refusals: Sequence[Mapping[str, int]], out: Path) -> str:
    reasons = sorted({reason for own in refusals for reason in own})
    if "undone" in reasons:
        cause = "made the model much worse and were undone, or had no usable update"
        advice = f"--lr is probably too high. Start a new run from {out / 'latest'} with a lower one"
    else:
        cause = f"had no usable update (refused: {', '.join(reasons)})"
        advice = "Check --lr and the volunteers' machines"
    return f"{len(refusals)} rounds in a row {cause}. {advice}, or run the same command to try again."


def _describe(line: Mapping[str, Any], rounds: int) -> str:
    refused = ", ".join(f"{count} {reason}" for reason, count in line["refused"].items())
    return (
        f"Round {line['step']:,} of {rounds:,}: {counted(line['updates'], 'update')}"
        f"{f' (refused: {refused})' if refused else ''}, held-out loss {line['held_out_loss']:.4f}, "
        f"{line['tokens_per_s']:,.0f} tokens/s."
    )

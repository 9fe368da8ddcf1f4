"""The flags of `potluck doctor`, and the report of `--check`."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from potluck.cli.doctor import doctor, without_home
from potluck.cli.groups import option
from potluck.cli.running import Terminal
from potluck.errors import PotluckError, UsageError
from potluck.options import Resources

if TYPE_CHECKING:
    from potluck.checkup.jobs import Finding

_Check = Annotated[bool, option(None, "Also try every fast path on tiny models. It takes minutes.", "--check")]
_Device = Annotated[str, option("DEVICE", "What --check tries: cpu, mps, cuda or cuda:1. auto is all.", "--device")]


def main(terminal: Terminal, check: _Check = False, device: _Device = "auto") -> None:
    """Print what a bug report needs. It uses no network, and shows no token or key."""
    device = Resources.parse(None, None, device, None).device
    if device != "auto" and not check:
        raise UsageError("--device says what to check, so it needs --check.")
    doctor()
    if check:
        _report(device)


def _report(device: str) -> None:
    from potluck.backends.discovery import find_accelerators
    from potluck.backends.verdicts import cached_verdicts
    from potluck.checkup.isolation import empty_cache

    devices = {"cpu": "the CPU"} if device in ("auto", "cpu") else {}
    devices |= {str(card.device): card.name for card in find_accelerators(device)}
    dropped = {key: verdict for key, verdict in cached_verdicts().items() if verdict.outcome != "passed"}
    if dropped:
        print("\nDropped in earlier runs")
        for (name, path), verdict in dropped.items():
            _show((f"{path} on {name}", verdict))

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    faults = []
    for device, name in devices.items():
        print(f"\nChecks on {name}", flush=True)
        with empty_cache() as folder:
            for finding in _findings(device, folder):
                _show(finding)
                faults.append(finding[1].is_fault)
    if any(faults):
        raise PotluckError(f"{sum(faults)} of {len(faults)} checks failed. Please put all of this in a bug report.")
    print(f"\nNone of the {len(faults)} checks failed.")


def _findings(device: str, scratch: Path) -> Iterator["Finding"]:
    """Each job's own, and then the verdicts on the fast paths that it was the first to ask for."""
    from potluck.backends.verdicts import Verdict, cached_verdicts
    from potluck.checkup.isolation import isolated
    from potluck.checkup.jobs import jobs_for

    for name, job in jobs_for(device).items():
        earlier = cached_verdicts()
        try:
            yield from isolated(functools.partial(job, Path(tempfile.mkdtemp(dir=scratch))))
        except PotluckError as error:
            yield name, Verdict("raised", str(error))
        yield from ((key[1], verdict) for key, verdict in cached_verdicts().items() if key not in earlier)


def _show(finding: "Finding") -> None:
    name, verdict = finding
    outcome = verdict.outcome.upper() if verdict.is_fault else verdict.outcome
    print(without_home(f"{outcome:<8}{name}: {verdict.detail}"), flush=True)

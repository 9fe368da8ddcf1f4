"""The public Python interface for working with others: hosting, joining and merging. It does not import torch."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from potluck import start
from potluck.jobs.child import Messenger
from potluck.jobs.job import Job
from potluck.lending import JoinOptions, check_joining, lend
from potluck.net.membership.preflight import require_network
from potluck.net.membership.shift import Resting
from potluck.options import ModelSpec, Resources, Size, check_quant
from potluck.progress import Reporter
from potluck.training.options import Options
from potluck.training.request import Trained, TrainRequest
from potluck.updates.options import Merged, MergeOptions
from potluck.volunteer.host.options import HostOptions, with_volunteers_defaults

_Path = str | os.PathLike[str]


def host(
    model: _Path,
    data: _Path,
    out: _Path,
    *,
    ram: Size | None = None,
    vram: Size | list[Size] | None = None,
    device: str = "auto",
    threads: int | None = None,
    on_step: Callable[[Mapping[str, Any]], None] | None = None,
    **options: Any,
) -> Job[Trained]:
    """Host a run that volunteers train, or go on with the one in `out`. It returns once the job has its `invite`.

    The options are those of `potluck train --volunteers`, such as `method="full"` or `wait_for=3`.
    `on_step` gets each round's line of `metrics.jsonl`, on a thread of its own.
    """
    resources = _own_resources(ram, vram, device, threads)
    hosting = HostOptions(**{one.name: options.pop(one.name) for one in fields(HostOptions) if one.name in options})
    hosting.parse(options, print)
    chosen = with_volunteers_defaults(Options(**options), options)
    work = partial(_host, ModelSpec(os.fspath(model)), Path(data), Path(out), chosen, hosting, resources)
    return Job(work, on_step)._wait_for_invite()


def host_pool(
    model: _Path, folder: _Path, *, listen: str | None = None, announce: str | None = None, quant: str | None = None
) -> Job[None]:
    """Host a pool until the job is stopped, as `potluck host` does. It returns once the job has its `invite`."""
    check_quant(quant)
    require_network()
    return Job[None](partial(_host_pool, os.fspath(model), Path(folder), listen, announce, quant))._wait_for_invite()


def join(
    invite: _Path,
    *,
    ram: Size | None = None,
    vram: Size | list[Size] | None = None,
    device: str = "auto",
    threads: int | None = None,
    **options: Any,
) -> Job[None]:
    """Lend this machine to a run until that ends, or to a pool until the job is stopped. It asks no questions.

    The options are those of `potluck join`, with `folder` for `--dir`.
    """
    resources, chosen = _own_resources(ram, vram, device, threads), JoinOptions(**options)
    check_joining(os.fspath(invite), chosen)
    return Job(partial(_join, os.fspath(invite), chosen, resources))


def merge(
    inputs: Sequence[_Path],
    out: _Path,
    *,
    model: _Path | None = None,
    bits: int | None = None,
    dtype: str = "float32",
    ram: Size | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> Merged:
    """Merge runs, earlier merges or update files into a new folder, or into an update file NAME.safetensors."""
    resources = Resources.parse(ram, None, "cpu", threads)
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    options = MergeOptions.parse(Path(out), None if model is None else os.fspath(model), dtype, bits, trust_remote_code)
    return start.merge_results([*map(Path, paths)], options, resources, Reporter())


def _own_resources(ram: Size | None, vram: Size | list[Size] | None, device: str, threads: int | None) -> Resources:
    return replace(Resources.parse(ram, vram, device, threads), own_process=True)


def _host(
    spec: ModelSpec,
    data: Path,
    out: Path,
    options: Options,
    hosting: HostOptions,
    resources: Resources,
    messenger: Messenger,
) -> Trained:
    request = TrainRequest(spec, data, out, options, resources, messenger)
    with contextlib.ExitStack() as cleanup:
        return start.open_run(request, cleanup, hosting.parse({}, messenger.show_invite)).train()


def _host_pool(
    model: str, folder: Path, listen: str | None, announce: str | None, quant: str | None, messenger: Messenger
) -> None:
    from potluck.net.membership.hosting import Hosting
    from potluck.pool.host.start import run_host

    run_host(model, folder, Hosting.parse(listen, announce, messenger.show_invite), quant, messenger)


def _join(
    invite: str, options: JoinOptions, resources: Resources, messenger: Messenger, after_shift: bool = False
) -> None:
    try:
        lend(invite, options, resources, messenger, lambda: True, after_shift)
    except Resting:
        messenger.start_afresh(partial(_join, invite, options, resources, after_shift=True))

"""Volunteering: the run's terms and the owner's consent first, then the model, then the work."""

import contextlib
import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from potluck.cache import disk_bytes, write_whole
from potluck.errors import PotluckError, UsageError
from potluck.memory import process
from potluck.model.files import ModelFiles
from potluck.model.machine import Machine
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.joining import Joining, open_mirror
from potluck.net.membership.messages import Description
from potluck.net.membership.mirror import FETCHING_BYTES, Mirror
from potluck.options import Resources
from potluck.progress import Progress
from potluck.training import setup, start
from potluck.training.backprop.layout import lay_out
from potluck.training.targets import attach_adapter
from potluck.units import GIB, format_size
from potluck.updates.flat_params import WORKING_BYTES
from potluck.updates.update_file import coded_bytes
from potluck.volunteer.messages import Brief
from potluck.volunteer.pacing import HOME_UP_RATE
from potluck.volunteer.replica import DOWN_BITS, Replica
from potluck.volunteer.store import Store
from potluck.volunteer.weights import open_weights, sizes_of, write_flat
from potluck.volunteer.worker.fetcher import Fetcher
from potluck.volunteer.worker.host_connection import Ended, HostConnection
from potluck.volunteer.worker.seeder import Seeder
from potluck.volunteer.worker.work import Work

_CONSENT_FILE, _CONSENT_VERSION = "consent.json", 1


def volunteer(
    dialer: Dialer, folder: Path, addresses: list[str], joining: Joining, resources: Resources, progress: Progress,
    note: Callable[[str], None], agrees: Callable[[], bool],
) -> None:  # fmt: skip
    """Return when the run has ended, or if the owner says no."""
    welcome, brief = dialer.ask("brief", Brief)
    description = welcome.description
    if joining.quant and joining.quant != brief.options.quant:
        raise UsageError("--quant is the host's choice in a run with volunteers. Leave it out.")
    if resources.ram_bytes is None:  # the owner is still using this computer
        available = process.available_bytes()
        resources = replace(resources, ram_bytes=process.resident_bytes() + max(available // 2, min(GIB, available)))
    for text in _costs(description, brief, resources, bool(addresses)):
        note(text)
    consent = folder / _CONSENT_FILE
    agreed = json.dumps({"version": _CONSENT_VERSION, "host": dialer.invite.identity})
    if not (consent.exists() and consent.read_bytes() == agreed.encode()):
        if not agrees():
            return
        write_whole(consent, agreed)
    mirror = open_mirror(dialer, joining, folder, description)
    with (
        contextlib.closing(HostConnection(dialer, joining.shown_name, addresses, note)) as connection,
        contextlib.suppress(Ended),
    ):
        note(f"Joined as {connection.name}. Ctrl-C stops at any moment, and the same command joins again.")
        _train(connection, mirror, brief, folder / "run", joining, resources, progress, note)
    shutil.rmtree(folder / "run", ignore_errors=True)
    note(f"The run has ended. It accepted {connection.news.tokens:,} tokens from this machine.")


def _costs(description: Description, brief: Brief, resources: Resources, seeds: bool) -> list[str]:
    what = "an adapter for " * (not brief.options.full) + description.name
    return [
        f"This run trains {what}. It asks of this machine:",
        f"  download       up to {format_size(brief.download_bytes)} at first",
        f"  traffic a day  about {format_size(brief.daily_down_bytes)} down and {format_size(brief.daily_up_bytes)} up"
        + ", and more up for what it passes on" * seeds,
        f"  disk           up to {format_size(brief.disk_bytes)}",
        f"  memory         up to {format_size(resources.ram_bytes or 0)} (--ram), at low priority",
    ]


def _train(
    connection: HostConnection,
    mirror: Mirror,
    brief: Brief,
    folder: Path,
    joining: Joining,
    resources: Resources,
    progress: Progress,
    note: Callable[[str], None],
) -> None:
    options, machine, store = brief.options, Machine(resources), Store(folder / "store")
    machine.set_aside(2 * WORKING_BYTES + FETCHING_BYTES)  # two threads work on spans
    connection.persist(partial(mirror.fetch_settings, False, progress))
    files = ModelFiles(str(mirror.folder), False, progress, None, mirror.description.name)
    attach_adapter(files.meta, options)
    stored = {} if options.from_scratch else files.sources(None)
    if stored:
        files.fetch()
    layout = lay_out(files.meta, options.full, folder / "state.bin", frozenset(brief.untied))
    if layout.digest != brief.layout:
        raise PotluckError(
            "this machine lays the model's weights out differently. Use the host's transformers version."
        )
    plan = setup.plan_training(machine, files, layout, options, brief.longest, brief.step_tokens, None)
    there = sum(disk_bytes(path) for top in (folder, mirror.folder) for path in top.rglob("*") if path.is_file())
    there += sum(file.size_bytes for file in mirror.description.files) * bool(mirror.local)
    setup.check_disk(folder, brief.disk_bytes - there, plan.step.writes.spill_bytes, "--dir")
    if (daily_bytes := plan.step.writes.daily_bytes) > 500e9:
        note(f"With this much memory, paging writes about {daily_bytes / 1e9:,.0f} GB a day, which wears an SSD.")

    def fetch(trained: bool) -> None:
        parts = [part for name, one in stored.items() if (name in layout.sources) == trained for part in one.parts]
        connection.persist(partial(mirror.fetch, parts, progress))

    def write_first(path: Path) -> None:
        fetch(trained=True)
        write_flat(path, layout, start.first_values(options, layout, stored, files.new_meta_model))

    fetch(trained=False)
    sources = stored if options.full else files.sources(options.quant)
    (sizes, moving), seeds = sizes_of(layout), bool(joining.listen)
    fetcher = Fetcher(connection, store, sizes, write_first, seeds, progress)
    if seeds:
        seeder = Seeder(connection, store, fetcher, coded_bytes(moving, DOWN_BITS), joining.up_rate or HOME_UP_RATE)
        connection.dialer.node.serve(seeder.handle)
    fetcher.catch_up()
    connection.start(fetcher.run)
    start.write_state(layout.only(range(0), False), start.copied({}))  # all holes, until the first base is put in
    vocabulary = files.meta.config.vocab_size
    with (
        open_weights(machine, files, sources, layout, plan, options, progress) as weights,
        contextlib.closing(Replica(folder, weights)) as replica,
    ):
        note("Ready. Training begins with the first task from the host.")
        Work(connection, fetcher, weights, replica, brief, vocabulary, folder, note).run()

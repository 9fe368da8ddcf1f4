"""A volunteer's start-up: the run's terms and the owner's consent first, then the model, then DiLoCo's inner loop."""

import contextlib
import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from potluck.cache import folder_bytes, write_whole
from potluck.errors import BudgetError, PotluckError, UsageError
from potluck.memory import process
from potluck.net.membership.joining import Guest
from potluck.net.membership.mirror import FETCHING_BYTES
from potluck.net.membership.shift import Resting
from potluck.net.transport.releases import V0_2
from potluck.options import Resources
from potluck.planner.machine import Machine
from potluck.progress import Reporter
from potluck.training.staging import check_disk, free_bytes
from potluck.units import GIB
from potluck.updates.flat_params import WORKING_BYTES
from potluck.volunteer.messages import Brief
from potluck.volunteer.store import Store
from potluck.volunteer.weights import sizes_of
from potluck.volunteer.worker.costs import Costs
from potluck.volunteer.worker.fetcher import Fetcher
from potluck.volunteer.worker.host_connection import Ended, HostConnection
from potluck.volunteer.worker.inner_loop import InnerLoop
from potluck.volunteer.worker.lean_base import LEAN_FILE, LeanBase
from potluck.volunteer.worker.model_copy import ModelCopy
from potluck.volunteer.worker.reachable import serve_others
from potluck.volunteer.worker.remote import RemoteLayers
from potluck.volunteer.worker.session import Sessions
from potluck.volunteer.worker.strength import (
    MOST_DAILY_WRITES,
    Share,
    check_share,
    fit_disk,
    fit_memory,
    fit_uplink,
    largest_share,
    largest_slice,
)

_CONSENT_FILE, _CONSENT_VERSION = "consent.json", 1
_DELIVERY_S = 3600.0  # how long past its shift it tries to deliver its last update


def volunteer(
    guest: Guest, resources: Resources, reporter: Reporter, agrees: Callable[[], bool], pool: RemoteLayers | None = None
) -> None:
    """Return when the run has ended, or if the owner says no."""
    dialer, folder, joining, note = guest.dialer, guest.folder, guest.joining, reporter.note
    welcome, brief = dialer.ask("brief", Brief)
    description = welcome.description
    if joining.quant and joining.quant != brief.options.quant:
        raise UsageError("--quant is the host's choice in a run with volunteers. Leave it out.")
    if pool:
        pool.check_model(description, brief.options.from_scratch)
    if resources.ram_bytes is None:  # the owner is still using this computer
        available = process.available_bytes()
        resources = replace(resources, ram_bytes=process.resident_bytes() + max(available // 2, min(GIB, available)))
    costs = Costs(
        description, brief, resources.ram_bytes or 0, bool(guest.addresses), pool.own_share() if pool else None
    )
    share = Share(is_fixed=True) if pool else _first_share(guest, costs)
    for text in costs.lines(share):
        note(text)
    consent = folder / _CONSENT_FILE
    agreed = json.dumps({"version": _CONSENT_VERSION, "host": dialer.invite.identity})
    if not (consent.exists() and consent.read_bytes() == agreed.encode()):
        if not agrees():
            return
        write_whole(consent, agreed)
    mirror = guest.open_mirror(description)
    guest.shift.check()  # only now, as its owner may be asleep when the first shift begins
    reporter = guest.shift.interrupting(reporter)
    with (
        contextlib.closing(HostConnection(dialer, joining.shown_name, guest.addresses, note)) as connection,
        contextlib.suppress(Ended),
    ):
        note(f"Joined as {connection.welcome.name}. Ctrl-C stops at any moment, and the same command joins again.")
        connection.start(partial(guest.shift.watch, _DELIVERY_S, note, connection.wake))
        machine = Machine(resources)
        machine.reserved_bytes = 2 * WORKING_BYTES + FETCHING_BYTES  # two threads work on spans
        if joining.listen:
            machine.reserved_bytes += WORKING_BYTES  # and a third, for a group's sum
        _train(ModelCopy(connection, mirror, brief, reporter.progress, pool), machine, guest, costs, share, reporter)
    shutil.rmtree(folder / "run", ignore_errors=True)
    note(f"The run has ended. It accepted {connection.news.tokens:,} tokens from this machine.")


def _first_share(guest: Guest, costs: Costs) -> Share:
    """From what is known before anything is downloaded."""
    joining, brief = guest.joining, costs.brief
    if joining.share:
        if joining.share < 1:
            guest.dialer.require(V0_2, "--share")
        return check_share(brief, joining.share)
    share = Share()
    if joining.has_rested and (guest.folder / "run" / LEAN_FILE).exists():  # the whole model would need a new base
        share = largest_share(brief, "as it trained a slice before its rest")
    share = fit_disk(brief, share, costs.disk_bytes, free_bytes(guest.folder) + folder_bytes(guest.folder))
    return fit_uplink(brief, share, joining.up_rate) if joining.up_rate else share


def _last_share(share: Share, sessions: Sessions, costs: Costs, note: Callable[[str], None]) -> Share:
    """From the plan of a step on this machine. It is no larger, so the owner's consent holds."""
    brief = costs.brief
    if sessions.units.sizes != brief.units:
        if not share.is_whole:
            raise PotluckError("the host cuts the model into other slices. Use one version of potluck everywhere.")
        return replace(share, is_fixed=True)
    try:
        last = fit_memory(brief, share, lambda fraction: sessions.plan(largest_slice(brief.units, fraction)).plan)
        sessions.plan(largest_slice(brief.units, last.fraction))
    except BudgetError:  # a slice has more stages, so near the smallest budget only the whole model fits
        if not share.is_whole:
            raise
        return replace(share, is_fixed=True)
    if last != share:
        for text in costs.lines(last):
            note(text)
    return last


def _train(model: ModelCopy, machine: Machine, guest: Guest, costs: Costs, share: Share, reporter: Reporter) -> None:
    brief, connection, mirror = model.brief, model.connection, model.mirror
    folder, progress = guest.folder / "run", reporter.progress
    store = Store(folder / "store")
    in_pool = partial(model.pool.open_learner, terms=brief, on_wait=connection.check) if model.pool else None
    sessions = Sessions(machine, model.files, model.open_files, brief, folder, progress, in_pool)
    share = _last_share(share, sessions, costs, reporter.note)
    sessions.clear(keep_lean=not share.is_whole)
    writes, layout = sessions.plan(largest_slice(brief.units, share.fraction)).plan.step.writes, sessions.layout
    there = folder_bytes(folder) + folder_bytes(mirror.folder)
    if mirror.local and not model.pool and (share.is_whole or brief.options.layers):
        there += sum(file.size_bytes for file in mirror.description.files)
    needed_bytes = costs.disk_bytes(share.fraction) - there
    check_disk(folder, needed_bytes, writes.spill_bytes, "--dir")
    if writes.daily_bytes > MOST_DAILY_WRITES:
        daily_gb = writes.daily_bytes / 1e9
        reporter.note(f"With this much memory, paging writes about {daily_gb:,.0f} GB a day, which wears an SSD.")

    model.fetch_own(layout)
    sizes, moving = sizes_of(layout, brief.both_factors)
    lean = None if share.is_whole else LeanBase(sessions.lean_layout)
    passing = folder / "model" if lean or (model.pool and brief.options.full) else None
    lacks_layers = model.pool and brief.options.dora  # DoRA starts from the layers' norms, so its first base is fetched
    write_first = None if lacks_layers else partial(model.write_first, layout, passing)
    fetcher = Fetcher(
        connection, store, sizes, write_first, bool(guest.joining.listen), progress, lean, brief.fragments
    )
    fetcher.catch_up()
    merger = serve_others(guest, fetcher, moving, needed_bytes, reporter) if fetcher.seeds else None
    connection.start(fetcher.run)
    try:
        InnerLoop(fetcher, sessions, share, brief, folder, reporter.note, guest.shift, merger, model.pool).run()
    except Resting:
        fetcher.stop()
        raise

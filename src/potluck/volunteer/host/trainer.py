"""The training strategy of a DiLoCo host: volunteers take the steps. Its folder and result are those of any run."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from potluck.cache import sync_folder
from potluck.checkpoint.locate import Checkpoint
from potluck.data.examples import Example
from potluck.errors import PotluckError
from potluck.memory.process import allow_many_files
from potluck.model.files import ModelFiles
from potluck.net.membership.admission import SERVING_BYTES
from potluck.net.membership.catalogue import Catalogue
from potluck.net.membership.compatibility import newer_option
from potluck.net.membership.hosting import Volunteers
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.releases import V0_2
from potluck.training import start
from potluck.training.backprop.layout import Layout
from potluck.training.folder import METRICS_FILE, RunFolder
from potluck.training.loop import Speed
from potluck.training.metrics import Metrics, read_metrics
from potluck.training.options import Options
from potluck.training.order import Order
from potluck.training.request import Trained
from potluck.training.run import Strategy
from potluck.units import MIB
from potluck.updates.flat_params import WORKING_BYTES
from potluck.volunteer.chain import link_or_copy
from potluck.volunteer.groups.audit import AUDIT_BYTES
from potluck.volunteer.host import latest
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.generations import Generations, generation_folder
from potluck.volunteer.host.groups import Groups
from potluck.volunteer.host.handlers import Handlers
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.host.hosted_run import HostedRun
from potluck.volunteer.host.incoming import Incoming
from potluck.volunteer.host.merger import Merger
from potluck.volunteer.host.probe import PROBE_FILE, hollow, open_probe, probe_setup
from potluck.volunteer.host.result import TrainedTogether
from potluck.volunteer.host.round_loop import merge_rounds
from potluck.volunteer.host.supervisor import Tools
from potluck.volunteer.messages import Generation
from potluck.volunteer.outer_step import BASE, OuterStep
from potluck.volunteer.pacing import RATE_FACTOR, RECEIVING, SENDING
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.store import Store
from potluck.volunteer.tasks import Length
from potluck.volunteer.transfer import PART_BYTES
from potluck.volunteer.weights import sources_in, write_flat

_RESERVED_BYTES = WORKING_BYTES + AUDIT_BYTES + 4 * (RECEIVING + SENDING) * PART_BYTES + SERVING_BYTES
_DAEMON_BYTES = 96 * MIB


def volunteer_strategy(options: Options, checkpoint: Callable[[], Checkpoint], volunteers: Volunteers) -> Strategy:
    return Strategy(
        open_files=lambda: ModelFiles(checkpoint()),
        take_steps=lambda run: _take_steps(HostedRun(run, volunteers), checkpoint()),
        summarise=lambda run, usual: HostedRun(run, volunteers).summarise(usual),
        check=lambda: volunteers.hosting.free_address(0),
        conclude=_conclude,
        settings={"volunteers": True, "sync_every": volunteers.sync_every, "fragments": volunteers.fragments},
        reserved_bytes=_RESERVED_BYTES + _DAEMON_BYTES,
        lr_factor=1.0 if options.full and not options.from_scratch else RATE_FACTOR,
        keeps_state=False,
    )


def _conclude(folder: RunFolder, result: Trained) -> TrainedTogether:
    def link_result(target: Path) -> None:
        for name in folder.record["result"]:
            link_or_copy(folder.path / name, target / name)

    if (keys := HostFolder(folder.path)).exists():  # which must not be passed on with the model
        latest.publish(folder.path, link_result)
        latest.discard(folder.path)
        keys.remove_keys()
    names = ("held_out_loss", "bytes_up", "bytes_down", "host_bytes_sent", "host_bytes_received")
    return TrainedTogether(**asdict(result) | {name: folder.record[name] for name in names if name in folder.record})


def _take_steps(hosted: HostedRun, checkpoint: Checkpoint) -> Speed:
    run, hyperparams = hosted.run, hosted.run.hyperparams
    folder, callbacks, state = run.request.folder, run.request.callbacks, run.request.folder.state
    options, layout = run.setup.options, run.setup.layout
    allow_many_files()
    catalogue = Catalogue(checkpoint, None, state, weights=not options.from_scratch)
    run_terms = hosted.terms(sum(file.size_bytes for file in catalogue.description.files))
    store = Store(state / "store")
    host_state = HostState.read(state) or _begin(state, layout, store, hosted.length)
    host_state.rounds.units = run_terms.units.sizes
    generations = Generations(state, store, host_state, hosted.is_large)
    generations.open()
    _empty_state(state, layout)
    examples = run.open_examples()
    order = Order(len(examples), replace(hyperparams, draws=1 << 62), options.shuffle, options.seed)
    held_out = [order.example(place) for place in order.held_out()[: 1 << 16]]
    probed = (held_out or range(len(examples)))[: hosted.probed_count()]
    metrics = Metrics(folder.path / METRICS_FILE, host_state.metrics_bytes)

    def batch(number: int) -> Iterable[Example]:
        return map(examples.__getitem__, order.batch(number))

    def tokens_in(batches: Sequence[int]) -> int:
        return sum(examples.length(index) for number in batches for index in order.batch(number))

    with contextlib.ExitStack() as resources:
        setup = probe_setup(run, hosted.is_large)
        scored = [examples[at] for at in probed]
        probe = resources.enter_context(open_probe(setup, scored, hosted.both_factors, callbacks.progress))
        callbacks.progress("Measuring the held-out loss", 0, 0)
        fragments = hosted.length.fragments
        outer_step = OuterStep(probe, state, generations.present, host_state.seed, host_state.outer, fragments)
        folder.holds_work = True
        if not host_state.outer.stepped:
            hosted.publish(host_state.rounds.version)
        run.setup.machine.reserved_bytes = _RESERVED_BYTES  # the daemon now counts by itself
        keys = HostFolder(folder.path)
        resources.enter_context(keys.claimed())
        node = resources.enter_context(hosted.hosting.listening(keys, volunteers=True))
        coordinator = Coordinator(keys, catalogue, host_state, run_terms, callbacks)
        incoming = Incoming(coordinator)
        groups = Groups(Tools(coordinator, incoming, outer_step, tokens_in))
        coordinator.handlers |= Handlers(coordinator, store, incoming, groups, batch).handlers
        if option := newer_option(options, layout):
            coordinator.require(V0_2, option)
        if hosted.both_factors and not options.full:
            coordinator.require(V0_2, "LoRA with both factors trained")
        if fragments > 1:
            coordinator.require(V0_2, "sending the model in fragments")
        coordinator.open(node)
        resources.callback(coordinator.close)
        callbacks.participants = coordinator.overview
        callbacks.warn("whoever has the invite can read the model and the training data.")
        hosted.hosting.invite_all(keys, callbacks)
        merger = Merger(coordinator, outer_step, generations, incoming, metrics, tokens_in)
        merge_rounds(hosted, coordinator, merger, metrics)
        coordinator.wait_for_departures()
        base = generations.present / BASE
        held_out_loss = probe.mean_loss(base, map(examples.__getitem__, held_out)) if held_out else None
        folder.note(**_traffic(host_state), held_out_loss=held_out_loss)
    for spent in (store.folder, run_terms.incoming):  # to make room for the result
        shutil.rmtree(spent, ignore_errors=True)
    latest.discard(folder.path)
    start.write_state(layout, start.copied(sources_in(base, layout)), callbacks.progress, anew=False)
    assert folder.saved
    folder.save(replace(folder.saved, step=hyperparams.steps))
    lines = list(read_metrics(folder.path / METRICS_FILE))
    return Speed(sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines), 0.0)


def _begin(state: Path, layout: Layout, store: Store, length: Length) -> HostState:
    if (state / PROBE_FILE).exists():  # so the first weights are gone
        raise PotluckError(f"{state} has lost its crowd.json. Start a new run from `latest`.")
    first = generation_folder(state, 0)
    first.mkdir(parents=True, exist_ok=True)
    write_flat(first / BASE, layout, start.copied(layout.sources))
    host_state = HostState(Rounds(length), [Generation(version=0, base=store.add(first / BASE), merged=None)])
    for folder in (first, first.parent, store.folder):
        sync_folder(folder)
    host_state.write(state)
    return host_state


def _empty_state(state: Path, layout: Layout) -> None:
    """Until the run's end its weights are in the bases. The file of state keeps only its size, at every moment."""
    empty = state / "empty.bin"
    for path in (state / PROBE_FILE, empty):
        hollow(path, layout)
    os.replace(empty, layout.path)


def _traffic(host_state: HostState) -> dict[str, int]:
    totals = host_state.totals
    merged = [one.merged.size_bytes for one in host_state.generations if one.merged] or [0]
    down_bytes = totals.merged_bytes // totals.merged_sends if totals.merged_sends else merged[-1]
    return {
        "bytes_up": totals.up_bytes // max(1, totals.deliveries),
        "bytes_down": down_bytes + totals.data_bytes // max(1, totals.tasks),
        "host_bytes_sent": totals.sent_bytes,
        "host_bytes_received": totals.received_bytes,
    }

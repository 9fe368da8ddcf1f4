"""Starting a job. Whatever can be refused without torch comes first, and then only the imports that the job needs."""

import contextlib
import functools
import gc
import importlib
from dataclasses import replace
from typing import TYPE_CHECKING

from potluck.checkpoint.locate import Checkpoint, locate
from potluck.options import ModelSpec, Resources
from potluck.progress import Reporter

if TYPE_CHECKING:
    from potluck.inference.loader import Loader
    from potluck.net.membership.hosting import Volunteers
    from potluck.pool.client.connect import PoolConnection
    from potluck.training.request import TrainRequest
    from potluck.training.run import TrainingRun


def import_libraries(resources: Resources) -> None:
    """Import torch and transformers. A command pauses the garbage collector, which would take a sixth of the time."""
    if resources.own_process:
        gc.disable()
        importlib.import_module("potluck.model.files")
        gc.freeze()
        gc.enable()


def open_loader(spec: ModelSpec, resources: Resources, reporter: Reporter) -> "Loader":
    reporter.progress("Starting", 0, 0)
    model = locate(spec, reporter.progress, with_checkpoint=spec.pool is None)
    with contextlib.ExitStack() as failing:
        if pool := _connect(spec, resources, reporter, failing):
            pool.description.check_quant(spec.quant)
            if pool.description.quant and not spec.quant:
                reporter.note(f"This pool's weights are {pool.description.quant}.")
            model = replace(model, spec=replace(spec, quant=pool.description.quant))
        import_libraries(resources)
        from potluck.inference.loader import Loader

        loader = Loader(model, resources, reporter, pool)
        failing.pop_all()
    return loader


def open_run(
    request: "TrainRequest", cleanup: contextlib.ExitStack, volunteers: "Volunteers | None" = None
) -> "TrainingRun":
    """A run on this machine, through a pool, or with volunteers. `cleanup` gets what to close after it."""
    spec, callbacks = request.spec, request.callbacks
    callbacks.progress("Starting", 0, 0)
    checkpoint = functools.cache(lambda: Checkpoint(spec.model, spec.trust_remote_code, callbacks.progress))
    pool = _connect(spec, request.resources, callbacks, cleanup)
    if not pool and not request.is_done:
        checkpoint()
    import_libraries(request.resources)
    from potluck.model.files import ModelFiles
    from potluck.training.loop import run_loop
    from potluck.training.run import Strategy, TrainingRun

    if pool:
        from potluck.pool.client.trainer import pool_strategy

        return TrainingRun(request, pool_strategy(pool, request.options))
    if volunteers:
        from potluck.volunteer.host.trainer import volunteer_strategy

        return TrainingRun(request, volunteer_strategy(request.options, checkpoint, volunteers))
    return TrainingRun(request, Strategy(lambda: ModelFiles(checkpoint()), run_loop))


def _connect(
    spec: ModelSpec, resources: Resources, reporter: Reporter, cleanup: contextlib.ExitStack
) -> "PoolConnection | None":
    if spec.pool is None:
        return None
    from potluck.net.membership.preflight import check_invite

    invite, _ = check_invite(spec.pool, for_a_pool=True)
    import_libraries(resources)
    from potluck.pool.client.connect import PoolConnection

    return cleanup.enter_context(contextlib.closing(PoolConnection(invite, spec.model, reporter)))

"""A pool that holds the layers of a volunteer's replica. The joining machine has the embedding and the head."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from potluck.backends.cpu.jit import sleeping_when_idle
from potluck.cache import POOLED, cache_folder
from potluck.checkpoint.locate import Checkpoint
from potluck.errors import UsageError
from potluck.model.meta_model import MetaModel, read_config
from potluck.net.membership.messages import Description
from potluck.net.membership.mirror import Mirror
from potluck.net.transport.invite import Invite
from potluck.planner.pool import ReplicaWork
from potluck.pool.client.host_client import HostClient
from potluck.pool.client.shard import PoolShard
from potluck.pool.files import PoolFiles
from potluck.pool.messages import Lesson
from potluck.progress import Reporter
from potluck.training.learner import Learner
from potluck.training.setup import Setup, Terms, open_learner

_HARMLESS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


class ReplicaPool:
    """Unless it `is_patient`, it refuses a pool that cannot be used. That is taken from the first learner on."""

    def __init__(self, invite: Invite, reporter: Reporter, is_patient: bool = False) -> None:
        self._host, self._progress = HostClient(invite, reporter, is_patient), reporter.progress
        self._remote: PoolShard | None = None

    def check_model(self, run: Description, from_scratch: bool) -> None:
        """From scratch only the shapes matter, as the members' own weights are never read."""
        own = self._host.description
        if own.config != run.config:
            raise self._another_model(run, "their configs differ")
        if not from_scratch and own.fingerprint != run.fingerprint:
            raise self._another_model(run, "their weights differ")

    def own_share(self) -> float:
        meta = MetaModel(_config_in(self._mirror))
        sizes = {name: parameter.numel() for name, parameter in meta.model.named_parameters()}
        return sum(size for name, size in sizes.items() if meta.layer_of(name) is None) / sum(sizes.values())

    def open_files(self, mirror: Mirror) -> PoolFiles:
        """This machine's part of the run's model. The configs' digests left out their texts and nested values."""
        files = PoolFiles(mirror, None, self._progress)
        ours, theirs = _config_in(mirror).to_dict(), _config_in(self._mirror).to_dict()
        if keys := [key for key in ours | theirs if key not in _HARMLESS and ours.get(key) != theirs.get(key)]:
            raise self._another_model(mirror.description, f"their configs differ in {keys[0]}")
        return files

    @contextlib.contextmanager
    def open_learner(self, setup: Setup, terms: Terms, on_wait: Callable[[], None]) -> Iterator[Learner]:
        """Wait for the members. The learner's weights are yet to be written, and it may raise StateLostError."""
        host, layout = self._host, setup.layout
        layers = [layout.only(range(index, index + 1), False) for index in range(len(setup.files.meta.layers))]
        state_bytes = tuple(layer.state_bytes(setup.options.muon) for layer in layers)
        host.on_wait = on_wait
        host.claim(replica=ReplicaWork(terms.step_tokens, state_bytes))
        lesson = Lesson(
            options=setup.options,
            longest=terms.longest,
            step_tokens=terms.step_tokens,
            untied=terms.untied,
            tokens=terms.tokens,
            layout=layout.digest,
            step=0,
            mark=None,
            replica=True,
        )
        with contextlib.closing(PoolShard(host, lesson, setup, self._progress)) as remote:
            self._remote = remote
            host.is_patient = True  # the pool has worked once, and nobody may be watching when it next fails
            # A member may be at work on the same cores.
            with sleeping_when_idle(), open_learner(setup, self._progress, remote, in_place=True) as learner:
                yield learner

    def is_member_leaving(self) -> bool:
        return bool(self._remote and self._remote.is_member_leaving)

    def close(self) -> None:
        self._host.close()

    @functools.cached_property
    def _mirror(self) -> Mirror:
        """Of the pool's own model, with only its settings."""
        mirror = Mirror(self._host.description, cache_folder() / POOLED, None, self._host.dialer)
        mirror.fetch_settings(False, self._progress)
        return mirror

    def _another_model(self, run: Description, cause: str) -> UsageError:
        return UsageError(
            f"the pool holds {self._host.description.name}, and this run trains {run.name}: {cause}. "
            "Start the pool's host with the run's model, or leave out --pool."
        )


def _config_in(mirror: Mirror) -> Any:
    with Checkpoint(str(mirror.folder)).settings(with_tokenizer=False) as folder:
        return read_config(folder, mirror.description.name, False)

"""Meeting a pool as a client, and making sure that its model is the one that the user named."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from potluck.cache import POOLED, cache_folder
from potluck.checkpoint.locate import Checkpoint, config_digest, local_copy
from potluck.errors import UsageError
from potluck.net.membership.mirror import Mirror
from potluck.net.transport.invite import Invite
from potluck.pool.client.host_client import HostClient
from potluck.progress import Progress


@dataclass(frozen=True)
class PoolConnection:
    host_client: HostClient
    mirror: Mirror
    named: str
    local: Checkpoint | None  # the user's own copy, whose weights are still to be compared with the pool's

    def another_model(self) -> UsageError:
        return _another_model(self.named, self.host_client.description.name)


def connect(invite: Invite, model: str, progress: Progress, note: Callable[[str], None]) -> PoolConnection:
    """`model` is the pool's name for its model, or a copy on this machine. Nothing more than needed is downloaded."""
    host_client = HostClient(invite, progress, note)
    with contextlib.ExitStack() as failing:
        failing.callback(host_client.close)
        description, path = host_client.description, os.path.expanduser(model)
        copy = local = None
        if os.path.exists(path) or model.lower() != description.name.lower():
            with contextlib.suppress(UsageError):
                local = Checkpoint(str(copy)) if (copy := local_copy(path)) else None
            if not local or config_digest(local.folder) != description.config:
                raise _another_model(model, description.name)
        mirror = Mirror(description, cache_folder() / POOLED, copy, partial(host_client.dialer.open, "files"))
        failing.pop_all()
    return PoolConnection(host_client, mirror, model, local)


def _another_model(named: str, pools: str) -> UsageError:
    if os.path.normpath(named) == pools:
        return UsageError(f"the folder {named} holds another model than the pool's. Run this from another folder.")
    return UsageError(f"this pool runs {pools}, and {named} is a different model. Give {pools} as MODEL.")

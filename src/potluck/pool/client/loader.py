"""Loading a model whose layers are in a pool."""

import contextlib
from typing import Any

from potluck.checkpoint.adapter import Adapter
from potluck.errors import UnsupportedError, UsageError
from potluck.inference.loader import Loader
from potluck.model.lora import FACTORS, is_factor
from potluck.model.meta_model import MetaModel, read_config
from potluck.model.stage import Stage
from potluck.model.values import fingerprint
from potluck.model.weight_map import find_sources
from potluck.options import Resources
from potluck.planner.model_info import ModelInfo
from potluck.pool.client.connect import PoolConnection
from potluck.pool.client.stage import Adaptation, RemoteStage
from potluck.pool.files import PoolFiles, layer_of
from potluck.progress import Progress


def open_files(connection: PoolConnection, progress: Progress, adapter: Adapter | None = None) -> PoolFiles:
    """A fine-tuned relative has the same config and files, so the user's own copy is told apart by its weights."""
    if connection.local:
        try:
            meta = MetaModel(read_config(connection.local.folder, connection.named, False))
            same = (
                fingerprint(find_sources(meta, connection.local.tensors()))
                == connection.host_client.description.fingerprint
            )
        except UsageError as error:
            raise connection.another_model() from error
        if not same:
            raise connection.another_model()
    connection.mirror.fetch_settings(True, progress)
    return PoolFiles(connection.mirror, None, progress, adapter)


class PoolLoader(Loader):
    def __init__(
        self, connection: PoolConnection, resources: Resources, quant: str | None, draft: str, trust_remote_code: bool,
        progress: Progress, adapter: str | None,
    ) -> None:  # fmt: skip
        self._connection, description = connection, connection.host_client.description
        description.check_quant(quant)
        super().__init__(description.name, resources, description.quant, draft, trust_remote_code, progress, adapter)
        if description.quant and not quant:
            connection.host_client.note(f"This pool's weights are {description.quant}.")

    def _open_files(self, name: str, trust_remote_code: bool, adapter: Adapter | None) -> PoolFiles:
        files = open_files(self._connection, self._progress, adapter)
        self._adapter = _adaptations(files)
        return files

    def _passes_are_cheap(self, info: ModelInfo) -> bool:
        return False

    def _remote_stages(self, resources: contextlib.ExitStack) -> list[Stage]:
        host_client, meta = self._connection.host_client, self.files.meta
        resources.callback(host_client.close)
        layers = range(len(meta.layers))
        stage = RemoteStage(host_client, layers, meta.config.hidden_size, any(meta.recurrent), self._adapter)
        stage.connect()
        return [stage]


def _adaptations(files: PoolFiles) -> dict[str, Adaptation]:
    """The part of the adapter that is inside the layers, and so goes to the members."""
    found = {}
    for name in files.adapted:
        if (layer := layer_of(files.meta, name)) is None:
            continue
        if not is_factor(name):
            raise UnsupportedError(
                f"the adapter replaces {name}, and a pool takes only LoRA factors for its layers. "
                "Fold it into the model with `potluck export`, and host that."
            )
        module = name.rpartition(".lora.")[0]
        lora: Any = files.meta.model.get_submodule(f"{module}.lora")
        first, second = (files.adapted[module + ending] for ending in FACTORS)
        found[module] = Adaptation(layer, lora.scale, (first, second))
    return found

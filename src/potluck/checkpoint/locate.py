"""Turn what the user typed as MODEL into a folder of files."""

import os
from pathlib import Path

from potluck.checkpoint.hub import Repository
from potluck.checkpoint.safetensors import index_folder
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UsageError
from potluck.progress import Progress, silent


class Checkpoint:
    """A model's files. Its config and tokenizer are in `folder` at once; its weights are fetched when asked for."""

    def __init__(self, name: str, with_code: bool = False, progress: Progress = silent) -> None:
        self.name = name
        self._repository: Repository | None = None
        path = Path(os.path.expanduser(name))
        if not name.strip():
            raise UsageError("the model's name is empty. Give a Hugging Face name or a folder.")
        if os.path.isdir(path):
            self.folder = path
        elif os.path.exists(path):
            raise UsageError(f"{name} is a file. Give the folder that holds config.json and the safetensors files.")
        elif path.is_absolute() or name.startswith(".") or name.count("/") > 1 or name.endswith("/") or "\\" in name:
            raise UsageError(f"there is no folder named {name}.")
        else:
            self._repository = Repository(name, with_code, progress)
            self.folder = self._repository.folder
        if not (self.folder / "config.json").is_file():
            raise UsageError(f"{name} has no config.json, so it is not a transformers model.")

    def tensors(self) -> dict[str, StoredTensor]:
        if self._repository:
            self._repository.download_weights()
        return index_folder(self.folder)

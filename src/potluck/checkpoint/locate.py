"""Turn what the user typed as MODEL into a folder of files."""

import codecs
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from potluck.cache import digest
from potluck.checkpoint.adapter import CONFIG_FILE
from potluck.checkpoint.hub import Repository, cached_folder
from potluck.checkpoint.safetensors import index_folder, read_json
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UsageError
from potluck.progress import Progress, silent

GENERATION_FILE, TEMPLATE_FILE = "generation_config.json", "chat_template.jinja"
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template.*"),
)
_EDITED = (".json", ".jinja")
_SETTINGS = (*_EDITED, ".txt", ".model", ".tiktoken", ".py")


class Checkpoint:
    """A model's files. Its config and tokenizer are in `folder` at once; its weights are fetched when asked for."""

    def __init__(self, name: str, with_code: bool = False, progress: Progress = silent) -> None:
        self.name = name
        self.repository: Repository | None = None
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
            self.repository = Repository(name, with_code, progress)
            self.folder = self.repository.folder
        if not (self.folder / "config.json").is_file():
            if (self.folder / CONFIG_FILE).is_file():
                raise UsageError(
                    f"{name} is an adapter. Give its base as MODEL and this with --adapter, or fold the two into one "
                    "model with `potluck export`."
                )
            raise UsageError(f"{name} has no config.json, so it is not a transformers model.")

    @contextmanager
    def settings(self) -> Iterator[Path]:
        """A folder with the config and the tokenizer as transformers needs them: without byte-order marks."""
        files = [path for path in self.folder.iterdir() if path.suffix in _SETTINGS and path.is_file()]
        marked = {path: encoding for path in files if (encoding := _marked_encoding(path))}
        if not marked:
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as name:
            for path in files:
                if path in marked:
                    Path(name, path.name).write_text(path.read_text(marked[path], "replace"), "utf-8")
                else:
                    shutil.copyfile(path, Path(name, path.name))
            yield Path(name)

    def tensors(self) -> dict[str, StoredTensor]:
        if self.repository:
            self.repository.download_weights()
        return index_folder(self.folder)

    def headers(self) -> dict[str, StoredTensor]:
        """The same without downloading them. It is empty if there are no weights, or they cannot be looked at."""
        if self.repository and self.repository.absent_files():
            return self.repository.index_remotely()
        if not any(self.folder.glob("*.safetensors")) and not any(self.folder.glob("*.bin")):
            return {}
        return index_folder(self.folder)


def config_digest(folder: Path) -> str:
    """The same for a copy that only names another dtype or path."""
    settings = read_json(folder / "config.json")
    return digest(repr(sorted((key, value) for key, value in settings.items() if isinstance(value, int | float))))


def local_copy(name: str) -> Path | None:
    """The folder of a model that is already on this machine."""
    return Path(name) if name and os.path.isdir(name) else cached_folder(name)


def _marked_encoding(path: Path) -> str | None:
    if path.suffix not in _EDITED or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        start = file.read(3)
    return "utf-8-sig" if start == codecs.BOM_UTF8 else "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else None

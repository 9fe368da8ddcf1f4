"""Download from Hugging Face the files of a model that potluck needs, and no others."""

import errno
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from huggingface_hub.utils.tqdm import tqdm

from potluck.checkpoint.safetensors import INDEX_FILE, SINGLE_FILE, index_file, index_header, no_weights, shard_names
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import PotluckError, UsageError, first_line
from potluck.progress import Progress
from potluck.units import format_size

_SETTINGS = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_OLDER_TOKENIZERS = ("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_TIMEOUT_S, _AT_ONCE = 15, 8


class Repository:
    """A model on the hub, at its newest commit. Without a network it is whatever the hub's cache holds."""

    def __init__(self, name: str, with_code: bool, progress: Progress) -> None:
        self._name, self._progress = name, progress
        self.weight_files: list[str] = []  # none without a network
        self._sizes: dict[str, tuple[int, bool]] = {}  # with whether it is new to the hub's cache
        with _explained(name):
            try:
                files = [file.rfilename for file in huggingface_hub.model_info(name, timeout=_TIMEOUT_S).siblings or ()]
            except Exception:
                # The kind of error that a lost connection raises varies with the version of huggingface_hub.
                if not (folder := cached_folder(name)):
                    raise
                self.folder = folder
                return
            if SINGLE_FILE not in files and INDEX_FILE not in files:
                raise no_weights(name, files)
            self.folder = Path(huggingface_hub.hf_hub_download(name, "config.json", tqdm_class=self._bar())).parent
            patterns = [*_SETTINGS, *_TEMPLATES, "tokenizer.json", INDEX_FILE]
            patterns += _OLDER_TOKENIZERS if with_code or "tokenizer.json" not in files else ()
            patterns += ["*.py"] if with_code else ()
            for file in files:
                if "/" not in file and any(fnmatch(file, pattern) for pattern in patterns):
                    self._download(file, tqdm_class=self._bar())
            self.weight_files = [SINGLE_FILE] if SINGLE_FILE in files else shard_names(self.folder / INDEX_FILE)

    def absent_files(self) -> dict[str, int]:
        """The files of weights that are not in the folder, with the bytes that each takes to download."""
        names = [file for file in self.weight_files if not (self.folder / file).exists()]
        with _explained(self._name), ThreadPoolExecutor(_AT_ONCE) as threads:
            unknown = [file for file in names if file not in self._sizes]
            for file in threads.map(lambda file: self._download(file, dry_run=True), unknown):
                self._sizes[file.filename] = file.file_size or 0, file.will_download
        return {file: self._sizes[file][0] * self._sizes[file][1] for file in names}

    def index_remotely(self) -> dict[str, StoredTensor]:
        """From the starts of the files. It is empty if the server does not send parts of files."""

        def index(file: str) -> list[StoredTensor]:
            if file not in absent:
                return index_file(self.folder / file)
            read = partial(read_range, self._name, self.folder.name, file)
            return index_header(self.folder / file, self._sizes[file][0], read)[0]

        absent = self.absent_files()
        try:
            with ThreadPoolExecutor(_AT_ONCE) as threads:
                return {tensor.name: tensor for found in threads.map(index, self.weight_files) for tensor in found}
        except UsageError:
            raise
        except PotluckError:
            return {}

    def download_weights(self) -> None:
        sizes = self.absent_files()
        with _explained(self._name):
            total, free = sum(sizes.values()), shutil.disk_usage(self.folder).free
            if total > free:
                raise PotluckError(
                    f"{self._name} needs {format_size(total)} more on the disk of {self.folder.parents[2]}, which has "
                    f"{format_size(free)} free. Free some space, or set HF_HOME to a folder on another disk."
                )
            done = 0
            for file, size in sizes.items():
                self._download(file, tqdm_class=self._bar(done, total))
                done += size

    def _download(self, file: str, **options: Any) -> Any:
        return huggingface_hub.hf_hub_download(self._name, file, revision=self.folder.name, **options)

    def _bar(self, before: int = 0, total: int = 0) -> Any:
        """A stand-in for the hub's progress bars, which reports to `progress` if there is a total."""
        progress, task = self._progress, f"Downloading {self._name}"
        furthest = 0  # a file may have two bars, for bytes received and bytes written

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})

            def update(self, n: int = 1) -> None:
                nonlocal furthest
                self.n += n
                furthest = max(furthest, self.n)
                if total:
                    progress(task, min(before + furthest, total), total)

        return Bar


def file_bytes(name: str, revision: str, file: str) -> int:
    with _explained(name):
        url = huggingface_hub.hf_hub_url(name, file, revision=revision)
        return huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0


def read_range(name: str, revision: str, file: str, offset: int, size_bytes: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size_bytes - 1}", "Accept-Encoding": "identity"}
    with _explained(name):
        url, session = huggingface_hub.hf_hub_url(name, file, revision=revision), huggingface_hub.get_session()
        with session.stream("GET", url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True) as response:
            hf_raise_for_status(response)
            if response.headers.get("Content-Length") != str(size_bytes) or (offset and response.status_code != 206):
                raise ConnectionError("the server does not send parts of files")
            return response.read()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except PotluckError:
        raise
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, then log in with `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise UsageError(f"{name} lacks a file that a transformers model has: {_file_of(error)}.") from error
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise UsageError(
                f"there is no folder named {name}, and Hugging Face has no such model that you may read. "
                "Check the spelling; for a private model, log in with `hf auth login`."
            ) from error
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
            raise PotluckError(
                f"the disk filled up while downloading {name}. "
                "Free some space, or set HF_HOME to a folder on another disk."
            ) from error
        raise PotluckError(
            f"cannot download {name}: {first_line(error)}. Check the connection, or give the model's folder."
        ) from error


def cached_folder(name: str, revision: str | None = None) -> Path | None:
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except errors.HFValidationError:
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _file_of(error: errors.RemoteEntryNotFoundError) -> str:
    return str(error.response.url).rpartition("/")[2]

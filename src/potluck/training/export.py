"""One ordinary model from an adapter and its base, or from a model in another format, inside the budget."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from potluck.checkpoint.adapter import CONFIG_FILE, RECORD_FILE, Adapter
from potluck.checkpoint.gguf.sets import is_gguf
from potluck.errors import UsageError
from potluck.formats import QUANT_FORMATS
from potluck.model.files import ModelFiles
from potluck.model.lora import FACTORS, is_transposed
from potluck.model.machine import Machine
from potluck.model.meta_model import MetaModel
from potluck.model.values import Values, read_whole, untied_names
from potluck.model.weight_map import Source
from potluck.options import Resources
from potluck.progress import Progress
from potluck.training import outputs, start
from potluck.training.gguf_export import GgufExport, modelfile_beside
from potluck.training.options import DTYPES
from potluck.training.setup import check_disk
from potluck.training.staging import check_free, staged


def export(
    source: str, out: Path, base_name: str | None, dtype: str, quant: str | None, resources: Resources,
    trust_remote_code: bool, progress: Progress,
) -> Path | None:  # fmt: skip
    """Return the Modelfile, if `out` is a GGUF file."""
    if dtype not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    modelfile = modelfile_beside(out) if is_gguf(out.name) else None
    if not modelfile:
        if quant:
            raise UsageError("--quant is for GGUF files. Give --out a name that ends in .gguf, or leave it out.")
        check_free(out)
    has = {
        name for name in (CONFIG_FILE, RECORD_FILE, "config.json") if Path(os.path.expanduser(source), name).is_file()
    }
    adapter = Adapter(source) if base_name or (has and "config.json" not in has) else None
    if not (name := base_name or (adapter.base_name if adapter else source)):
        raise UsageError(f"{source} does not say which model it was made for. Name it with --model.")
    machine = Machine(resources)
    try:
        files = ModelFiles(name, trust_remote_code, progress, adapter)
    except UsageError as error:
        if base_name or not adapter or os.path.exists(name):
            raise
        raise UsageError(f"{error} If the adapter's base is elsewhere, name it with --model.") from error
    gguf = GgufExport(files) if modelfile else None
    machine.check(files.info(None))
    files.fetch()
    sources, meta, format = files.sources(None), files.new_meta_model(), outputs.format_named(dtype)
    ties = meta.model.all_tied_weights_keys.items()
    untied = untied_names(meta, sources) | {
        one for one, other in ties if _factors(one, sources) or _factors(other, sources)
    }
    if gguf and modelfile:
        with staged(out.parent, out.name) as staging:
            format = QUANT_FORMATS[quant] if quant else format
            gguf.write(staging / out.name, modelfile.name, _folded(files.meta, sources), format, untied, progress)
        return modelfile
    with staged(out) as staging, files.checkpoint.settings() as base:
        check_disk(out, format.size_bytes(sum(math.prod(one.shape) for one in set(sources.values()))), 0)
        outputs.write_model(staging, base, meta, _folded(files.meta, sources), format, untied, progress)
        tokenizer, ends = files.prompter.tokenizer, [files.prompter.end_token]
        outputs.write_text_settings(
            staging, base, files.settings_folder, tokenizer.chat_template, [one for one in ends if one is not None]
        )
    return None


def _factors(name: str, sources: Mapping[str, Source]) -> list[Source]:
    names = [name.removesuffix(".weight") + end for end in FACTORS]
    return [sources[one] for one in names if one in sources]


def _folded(adapted: MetaModel, sources: Mapping[str, Source]) -> Values:
    plain = start.copied(sources, adapted)

    def values(name: str) -> Iterator[torch.Tensor]:
        if not (factors := _factors(name, sources)):
            yield from plain(name)
            return
        module, (a, b), top = adapted.model.get_submodule(name.removesuffix(".weight")), map(read_whole, factors), 0
        left, right = (a.T, b.T) if is_transposed(module) else (b, a)
        for rows in plain(name):
            yield torch.addmm(rows, left[top : top + len(rows)], right, alpha=module.lora.scale)
            top += len(rows)

    return values

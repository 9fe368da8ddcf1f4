"""Writing a model as a GGUF file that llama.cpp loads, with a Modelfile for Ollama."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from potluck.backends.generic.quantise import dtype_of, quantise
from potluck.checkpoint.gguf import layout, spelling, vocabulary
from potluck.checkpoint.gguf.names import PAIRED_FAMILIES
from potluck.data.modelfile import modelfile
from potluck.errors import UnsupportedError, UsageError
from potluck.formats import F32, Q8_0, Format
from potluck.inference.defaults import Defaults, read_defaults
from potluck.memory.disk import write_streaming
from potluck.model.files import ModelFiles
from potluck.model.meta_model import MetaModel
from potluck.model.values import Values
from potluck.progress import Progress
from potluck.training.outputs import Weights
from potluck.training.staging import check_disk


class GgufExport:
    """Making one refuses a model that llama.cpp would run differently, and needs no weights."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._meta = files, files.new_meta_model()
        config, prompter = self._meta.config, files.prompter
        defaults = read_defaults(files.settings_folder, [config.eos_token_id, prompter.end_token])
        known = [token for token in defaults.end_tokens if 0 <= token < min(config.vocab_size, len(prompter.tokenizer))]
        ends = sorted(known, key=lambda token: (token != prompter.end_token, token))
        self._stops, self._sampling = prompter.tokenizer.convert_ids_to_tokens(ends), _sampling_of(defaults)
        try:
            if self._meta.family not in layout.ARCHITECTURES:
                raise NotImplementedError(f"potluck writes only {', '.join(layout.ARCHITECTURES)} so")
            attention: Any = self._meta.layers[0].self_attn
            self._head_size = attention.head_dim
            self._fields, self._has_divisors = layout.fields_of(config, self._head_size, self._meta.context or 4096)
            self._fields |= self._text_fields(ends)
        except NotImplementedError as error:
            raise self._refusal(str(error)) from error

    def write(self, path: Path, modelfile_name: str, weights: Weights, format: Format, progress: Progress) -> None:
        values, untied = weights.values, weights.untied
        model = self._meta.model
        shapes = {name: tuple(one.shape) for name, one in model.state_dict().items()}
        names = {
            layout.name_in_gguf(name): name for name in shapes if untied or name not in model.all_tied_weights_keys
        }
        specs = {theirs: (shapes[name], _format_for(theirs, shapes[name], format)) for theirs, name in names.items()}
        if self._has_divisors:
            specs[layout.ROPE_DIVISORS] = (self._head_size // 2,), F32
        done, total = 0, sum(own.size_bytes(math.prod(shape)) for shape, own in specs.values())
        check_disk(path, total, 0)
        fields = {"general.name": Path(self._files.name).name, **self._fields}
        header = layout.lay_out(path, self._meta.family, fields, specs, format)
        own = self._files.prompter.tokenizer(spelling.PROBE)["input_ids"]
        if vocabulary.tokenizer_of(header.fields).encode(spelling.PROBE).ids != own:
            raise self._refusal("its tokenizer would cut text differently there")
        with write_streaming(path, anew=False) as write:
            for tensor in header.tensors:
                offset = tensor.offset
                for rows in self._rows(tensor.name, names.get(tensor.name), values):
                    write(offset, data := _encode(rows, tensor.format, tensor.name))
                    offset += data.nbytes
                    progress("Writing the result", done := done + data.nbytes, total)
        text = modelfile(path.name, self._files.prompter, self._stops, self._sampling)
        path.with_name(modelfile_name).write_bytes(text.encode())

    def _rows(self, theirs: str, name: str | None, values: Values) -> Iterator[torch.Tensor]:
        if name is None:
            yield _rope_divisors(self._meta, self._head_size)
        elif theirs.split(".")[-2] in ("attn_q", "attn_k") and self._meta.family in PAIRED_FAMILIES:
            left = torch.empty(0)
            for rows in values(name):
                left = torch.cat([left, rows])
                heads, left = left.tensor_split([len(left) // self._head_size * self._head_size])
                yield from [heads.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2)] if len(heads) else []
        else:
            yield from values(name)

    def _text_fields(self, ends: list[int]) -> dict[str, Any]:
        prompter, size = self._files.prompter, self._meta.config.vocab_size
        if not (backend := getattr(prompter.tokenizer, "backend_tokenizer", None)):
            raise NotImplementedError("it has no tokenizer.json")
        ids = {"bos": prompter.tokenizer.bos_token_id, "padding": prompter.tokenizer.pad_token_id}
        ids |= dict(zip(vocabulary.END_KEYS, ends, strict=False))
        fields = spelling.fields_of(backend, size) | {"tokenizer.ggml.add_bos_token": bool(prompter.opening)}
        fields |= {f"tokenizer.ggml.{key}_token_id": one for key, one in ids.items() if one is not None and one < size}
        if prompter.has_template:
            fields["tokenizer.chat_template"] = prompter.tokenizer.get_chat_template()
        if self._sampling["temperature"]:
            names = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}
            fields |= {f"general.sampling.{names.get(key, key)}": value for key, value in self._sampling.items()}
        return fields

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._files.name}, of the {self._meta.family} family, cannot be written as GGUF: {reason}. "
            "Give --out a folder, and try llama.cpp's converter on that."
        )


def _sampling_of(defaults: Defaults) -> dict[str, float]:
    """Under Ollama's names."""
    one = defaults.resolve({})
    own = {"top_k": one.top_k, "top_p": one.top_p, "min_p": one.min_p} if one.temperature else {}
    return {"temperature": one.temperature, **own, "repeat_penalty": one.repetition_penalty}


def _format_for(name: str, shape: tuple[int, ...], format: Format) -> Format:
    """As with `--quant` elsewhere, the head never goes below 8 bits. The embedding is often the head too."""
    if len(shape) == 1 or shape[-1] % format.block:
        return F32
    return Q8_0 if format.quantised and not name.startswith("blk.") else format


def _encode(rows: torch.Tensor, format: Format, name: str) -> torch.Tensor:
    if format.quantised:
        return quantise(rows, format)
    if (narrow := rows.to(dtype_of(format))).isinf().any():
        raise UsageError(f"{name} has values that are too large for {format.name}. Use another --dtype.")
    return narrow


def _rope_divisors(meta: MetaModel, size: int) -> torch.Tensor:
    plain = meta.config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    return plain / meta.model.model.rotary_emb.inv_freq

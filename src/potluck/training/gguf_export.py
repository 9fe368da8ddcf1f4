"""Writing a model as a GGUF file that llama.cpp loads, with a Modelfile for Ollama."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from potluck.checkpoint.gguf import layout, spelling, vocabulary
from potluck.checkpoint.gguf.names import PAIRED_FAMILIES
from potluck.data.modelfile import modelfile
from potluck.errors import UnsupportedError
from potluck.formats import F32, FLOAT_FORMATS, Q8_0, Format
from potluck.inference.defaults import Defaults, read_defaults
from potluck.model.files import ModelFiles
from potluck.model.values import Values, write_values
from potluck.model.weight_map import Source
from potluck.progress import Progress
from potluck.training.outputs import WRITING, Weights
from potluck.training.staging import check_disk


class GgufExport:
    """A GGUF writer. Its constructor reads no weights, and refuses a model that llama.cpp would run differently."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._meta = files, files.new_meta_model()
        config, prompter = self._meta.config, files.prompter
        defaults = read_defaults(files.settings_folder, [config.eos_token_id, prompter.end_token])
        known = [token for token in defaults.end_tokens if 0 <= token < min(config.vocab_size, len(prompter.tokenizer))]
        ends = sorted(known, key=lambda token: (token != prompter.end_token, token))
        self._stops = prompter.tokenizer.convert_ids_to_tokens(ends)
        self._sampling = _sampling_of(defaults)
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
        shapes = {name: tuple(one.shape) for name, one in self._meta.model.state_dict().items()}
        names = {layout.name_in_gguf(name): name for name in weights.names()}
        specs = {theirs: (shapes[name], _format_for(theirs, shapes[name], format)) for theirs, name in names.items()}
        if self._has_divisors:
            specs[layout.ROPE_DIVISORS] = (self._head_size // 2,), F32
        check_disk(path, sum(own.size_bytes(math.prod(shape)) for shape, own in specs.values()))
        fields = {"general.name": Path(self._files.name).name, **self._fields}
        header = layout.lay_out(path, self._meta.family, fields, specs, format)
        own = self._files.prompter.tokenizer(spelling.PROBE)["input_ids"]
        if vocabulary.tokenizer_of(header.fields).encode(spelling.PROBE).ids != own:
            raise self._refusal("its tokenizer would cut text differently there")
        places = {tensor.name: Source.of(tensor) for tensor in header.tensors}
        write_values(places, partial(self._rows, names, weights.values), WRITING, progress, FLOAT_FORMATS)
        text = modelfile(path.name, self._files.prompter, self._stops, self._sampling)
        path.with_name(modelfile_name).write_bytes(text.encode())

    def _rows(self, names: dict[str, str], values: Values, theirs: str) -> Iterator[torch.Tensor]:
        if theirs == layout.ROPE_DIVISORS:  # the RoPE divisors, which no parameter holds
            exponents = torch.arange(0, self._head_size, 2) / self._head_size
            unscaled = self._meta.config.rope_parameters["rope_theta"] ** -exponents
            yield unscaled / self._meta.model.model.rotary_emb.inv_freq
        elif theirs.split(".")[-2] in ("attn_q", "attn_k") and self._meta.family in PAIRED_FAMILIES:
            left = torch.empty(0)
            for rows in values(names[theirs]):
                left = torch.cat([left, rows])
                heads, left = left.tensor_split([len(left) // self._head_size * self._head_size])
                if len(heads):
                    yield heads.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2)
        else:
            yield from values(names[theirs])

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
    """The sampling defaults, under Ollama's names."""
    one = defaults.resolve({})
    own = {"top_k": one.top_k, "top_p": one.top_p, "min_p": one.min_p} if one.temperature else {}
    return {"temperature": one.temperature, **own, "repeat_penalty": one.repetition_penalty}


def _format_for(name: str, shape: tuple[int, ...], format: Format) -> Format:
    """A tensor's format. As with any `--quant`, the head keeps 8 bits. So does the embedding, often tied to it."""
    if len(shape) == 1 or shape[-1] % format.block:
        return F32
    return Q8_0 if format.quantised and not name.startswith("blk.") else format

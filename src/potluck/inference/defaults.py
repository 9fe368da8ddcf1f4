"""A model's generation config: its default sampling settings and its end-of-sequence tokens."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from potluck.checkpoint.safetensors import read_json
from potluck.errors import UsageError
from potluck.options import Sampling

_RANDOM = {"temperature", "top_k", "top_p", "min_p"}  # the settings that mean nothing to greedy decoding


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    samples: bool  # whether to sample when the user says nothing
    end_tokens: frozenset[int]

    def resolve(self, given: Mapping[str, Any]) -> Sampling:
        """The user's settings over the model's. Asking for top-p, top-k or min-p turns sampling on."""
        if given.get("temperature") == 0:
            return Sampling(**{name: given[name] for name in given.keys() - _RANDOM - {"seed"}})
        sampling = replace(self.sampling, **{"seed": secrets.randbits(63), **given})
        asked = {name for name, value in given.items() if value or name != "min_p"}  # clients send 0 for no min-p
        return sampling if self.samples or asked & _RANDOM else replace(sampling, temperature=0.0)


def read_defaults(folder: Path, other_end_tokens: list[Any]) -> Defaults:
    """Read generation_config.json, or config.json as in older models. Missing settings are transformers' defaults."""
    path = folder / "generation_config.json"
    path = path if path.exists() else folder / "config.json"
    settings = {name: value for name, value in read_json(path).items() if value is not None}
    listed = [settings.get("eos_token_id"), *other_end_tokens]
    ends = [token for item in listed for token in (item if isinstance(item, list) else [item])]
    samples = bool(settings.get("do_sample"))
    try:
        end_tokens = frozenset(int(token) for token in ends if token is not None)
        sampling = Sampling(
            temperature=float(settings.get("temperature", 1)),
            top_k=max(0, int(settings.get("top_k", 50 if samples else 0))),
            top_p=float(settings.get("top_p", 1)),
            min_p=float(settings.get("min_p", 0)),
            repetition_penalty=float(settings.get("repetition_penalty", 1)),
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} has a setting that cannot be used: {error}") from error
    return Defaults(sampling, samples, end_tokens)

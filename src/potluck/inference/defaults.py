"""How a model's authors want it sampled, and the tokens that end its answers."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from potluck.checkpoint.safetensors import read_json
from potluck.errors import UsageError
from potluck.inference.sampling import Sampling


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    samples: bool  # whether to sample when the user says nothing
    end_tokens: frozenset[int]

    def resolve(self, temperature: float | None, top_p: float | None, top_k: int | None, seed: int | None) -> Sampling:
        """The user's settings over the model's. Asking for top-p or top-k turns sampling on."""
        seed = secrets.randbits(63) if seed is None else seed
        given: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        sampling = replace(self.sampling, **{name: value for name, value in given.items() if value is not None})
        if temperature == 0:
            return Sampling()
        if not self.samples and temperature is None and top_p is None and top_k is None:
            return replace(sampling, temperature=0.0)
        return sampling


def read_defaults(folder: Path, other_end_tokens: list[Any]) -> Defaults:
    """From generation_config.json, or from config.json as in older models. What is absent is as in transformers."""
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

"""The `options` of Ollama's requests."""

from typing import Annotated, Any

from pydantic import Field

from potluck.server.dialects.fields import Closed, Stops

_PENALTY_WINDOW = 64  # Ollama's default


class Options(Closed):
    ignored = (
        # These say how to load a model, which `serve` has done.
        *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv", "use_mmap", "use_mlock"),
        *("logits_all", "vocab_only", "embedding_only"),
        # These say how to cut a text that is too long. potluck takes the model's whole context, and never cuts.
        *("num_ctx", "num_keep"),
        # These do nothing without `mirostat`.
        *("mirostat_tau", "mirostat_eta"),
        # Ollama itself no longer reads this.
        "penalize_newline",
    )
    neutral = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,)}

    num_predict: int = -1  # below 1 is no limit
    seed: Annotated[int, Field(lt=1 << 64)] = -1  # below 0 is a random one
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None  # -1 is the whole text, and 0 is no penalties
    stop: Stops = []

    def convert(self) -> dict[str, Any]:
        """As `GenerationOptions` names them."""
        return {
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "seed": self.seed if self.seed >= 0 else None,
            "temperature": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repeat_penalty,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "penalty_window": self._window(),
            "stop": [*filter(None, self.stop)] or None,
        }

    def _window(self) -> int | None:
        """The model's own penalty keeps its meaning, which is the whole text."""
        if self.repeat_last_n is not None:
            return None if self.repeat_last_n < 0 else self.repeat_last_n
        penalties = self.repeat_penalty, self.frequency_penalty, self.presence_penalty
        return _PENALTY_WINDOW if any(penalties) else None

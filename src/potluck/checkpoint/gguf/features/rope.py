"""Rotary position settings in both directions, with the meaning that llama.cpp gives to each key."""

import math
from dataclasses import dataclass
from typing import Any

from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Settings, require

DIVISORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_NOT_ROTATED = 1e30  # the divisor that stops a pair from turning
_SCALING = "rope.scaling."


@dataclass(frozen=True)
class Rope(Feature):
    """Its fields say which keys and tensors an architecture has."""

    partial: bool = False  # whether part of a head may be left unrotated
    divisors: bool = False  # of the frequencies, in tensors
    betas: bool = False
    log_multiplier: float = 0  # what YaRN's mscale_all_dim is multiplied by in the file, if it is there
    truncates: bool = True

    def read(self, file: Settings, config: Config) -> Config:
        rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 1e4)}
        share = file.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
        require(share == 1 or self.partial, "heads that are rotated in part")
        if self.partial:
            rope["partial_rotary_factor"] = share
        rope |= self._scaling(file)
        original = {key: rope[key] for key in rope.keys() & {"original_max_position_embeddings"}}
        return original | {"rope_parameters": rope}

    def write(self, config: Config) -> Fields:
        rope = global_rope(config)
        kind, scaling = rope["rope_type"], dict[str, Any]()
        known = ("default", "linear", "yarn", *(("llama3", "longrope", "proportional") if self.divisors else ()))
        require(kind in known, f"rope scaling of the kind {kind}")
        if kind in ("linear", "yarn"):
            scaling = {"type": kind, "factor": float(rope["factor"])}
        if kind == "yarn":
            scaling |= self._yarn_fields(rope)
        if switches(config):
            original = rope["original_max_position_embeddings"]
            reach = rope.get("factor") or config["max_position_embeddings"] / original
            factor = rope.get("attention_factor") or math.sqrt(1 + math.log(max(reach, 1), original))
            scaling = {"type": kind, "original_context_length": original, "attn_factor": float(factor)}
        share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
        fields = {"rope.dimension_count": int(config["head_dim"] * share), "rope.freq_base": float(rope["rope_theta"])}
        return fields | {_SCALING + key: value for key, value in scaling.items()}

    def _scaling(self, file: Settings) -> Config:
        context = file["context_length"]
        original = file.get(_SCALING + "original_context_length", context)
        old_factor = file.get("rope.scale_linear")
        factor = file.get(_SCALING + "factor", old_factor) or 1.0
        kind, gain = file.get(_SCALING + "type", "linear"), file.get(_SCALING + "attn_factor", 1.0)
        require(kind in ("none", "linear", "yarn", "longrope"), file.quote(_SCALING + "type"))
        scaled = factor != 1 and kind != "none"
        yarn = self._yarn(file, factor, gain)
        if self.divisors and (DIVISORS in file.tensors or SHORT in file.tensors):
            require(not scaled, f"rope scaling of the kind {kind}, as well as a list of frequencies")
            # Llama 3's frequencies come as a list of divisors, which is longrope with nothing to switch to.
            short, long = map(file.values, (DIVISORS, DIVISORS) if DIVISORS in file.tensors else (SHORT, LONG))
            return {
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": long,
                "factor": context / original,
                "attention_factor": gain,
                "original_max_position_embeddings": original,
            }
        for name in file.tensors.keys() & {DIVISORS, SHORT, LONG}:
            raise NotImplementedError(f"the tensor {name}")
        if scaled and kind == "yarn":
            return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original} | yarn
        require(gain == 1, file.quote(_SCALING + "attn_factor"))
        return {"rope_type": "linear", "factor": factor} if scaled else {}

    def _yarn(self, file: Settings, factor: float, gain: float) -> Config:
        # llama.cpp works the attention factor out from the other keys, whatever yarn_attn_factor says.
        file.ignore(_SCALING + "yarn_attn_factor", 1)
        file.ignore(_SCALING + "yarn_ext_factor", 1, -1)
        file.ignore(_SCALING + "yarn_truncate", self.truncates)
        yarn: Config = {"truncate": self.truncates}
        for name, usual in _BETAS.items():
            if self.betas:
                yarn[name] = file.get(f"{_SCALING}yarn_{name}", usual)
            else:
                file.ignore(f"{_SCALING}yarn_{name}", usual)
        if not self.log_multiplier:
            file.ignore(_SCALING + "yarn_log_multiplier", 0)
        elif multiplier := file.get(_SCALING + "yarn_log_multiplier"):
            yarn["mscale_all_dim"] = round(multiplier / self.log_multiplier, 6)
            yarn["mscale"] = yarn["mscale_all_dim"] if file.architecture == "deepseek2" else 1.0
        if gain != 1:
            yarn["attention_factor"] = gain * _attention_factor(factor, yarn)
        return yarn

    def _yarn_fields(self, rope: Config) -> Fields:
        fields = {"original_context_length": rope["original_max_position_embeddings"]}
        if self.betas:
            fields |= {f"yarn_{name}": float(rope.get(name) or usual) for name, usual in _BETAS.items()}
        if self.log_multiplier and rope.get("mscale_all_dim"):
            fields["yarn_log_multiplier"] = float(rope["mscale_all_dim"] * self.log_multiplier)
        if stated := rope.get("attention_factor"):
            fields["attn_factor"] = stated / _attention_factor(rope["factor"], rope)
        return fields


def global_rope(config: Config) -> Config:
    """The settings of the attention that reaches beyond any window."""
    ropes = config["rope_parameters"]
    return ropes.get("full_attention") or ropes.get("compress") or ropes


def switches(config: Config) -> bool:
    """Whether a longrope model needs both of its lists, or is of a family that has no other way to state one."""
    rope = global_rope(config)
    if rope["rope_type"] != "longrope":
        return False
    is_plain = rope["short_factor"] == rope["long_factor"] and rope.get("attention_factor") == 1
    return not is_plain or config["model_type"] == "phi3"


def as_proportional(rope: Config) -> Config:
    """Gemma 4's settings, from divisors that leave the first pairs as they are and stop the rest."""
    divisors = rope.get("short_factor", [])
    turning = divisors.count(1.0)
    stopped = all(divisor > _NOT_ROTATED / 2 for divisor in divisors[turning:])
    require(turning and stopped and rope["attention_factor"] == 1, "rotary frequencies that are not Gemma 4's")
    share = turning / len(divisors)
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share}


def divisors_of(config: Config, frequencies: list[float]) -> dict[str, list[float]]:
    """The tensors that go with the keys, given the frequencies at which the model's global layers turn."""
    if "rope_parameters" not in config:
        return {}
    rope = global_rope(config)
    if switches(config):
        return {SHORT: rope["short_factor"], LONG: rope["long_factor"]}
    if rope["rope_type"] == "proportional":
        return {DIVISORS: [1.0 if frequency else _NOT_ROTATED for frequency in frequencies]}
    if rope["rope_type"] in ("llama3", "longrope"):
        unscaled = (rope["rope_theta"] ** (-pair / len(frequencies)) for pair in range(len(frequencies)))
        return {DIVISORS: [plain / frequency for plain, frequency in zip(unscaled, frequencies, strict=True)]}
    return {}


def _attention_factor(factor: float, yarn: Config) -> float:
    """What YaRN multiplies rotated values by, unless it is told."""

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if yarn.get("mscale") and yarn.get("mscale_all_dim"):
        return magnitude(yarn["mscale"]) / magnitude(yarn["mscale_all_dim"])
    return magnitude(1)

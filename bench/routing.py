"""Routing as skewed as a real mixture's. `python -m bench.routing` measures Granite's again.

An expert's logit is a constant of its own plus noise that differs for each token. Both are normal, and the constants
are spread until the busiest quarter of the experts gets the share that it gets in Granite. Real neighbouring tokens
also choose alike, which this leaves out.
"""

import bisect
import functools

import torch

from bench import report, traces

BUSIEST_QUARTER = 0.495  # of the choices in a layer of Granite


def preferences(experts: int, top_k: int, generator: torch.Generator) -> torch.Tensor:
    """Each expert's constant, in deviations of the noise."""
    return _fitted_constants(experts, top_k)[torch.randperm(experts, generator=generator)]


def choose(constants: torch.Tensor, tokens: int, top_k: int, generator: torch.Generator) -> torch.Tensor:
    return (constants + torch.randn(tokens, len(constants), generator=generator)).topk(top_k).indices


def busiest_share(choices: torch.Tensor, experts: int, part: float) -> float:
    """The share of a layer's choices that goes to this part of its experts."""
    counts = choices.flatten().bincount(minlength=experts)
    return float(counts.topk(round(part * experts)).values.sum() / counts.sum())


def expected_share(experts: int, top_k: int, part: float) -> float:
    """What `busiest_share` comes to with this routing."""
    return _long_run_share(_fitted_constants(experts, top_k), top_k, part)


def _long_run_share(constants: torch.Tensor, top_k: int, part: float) -> float:
    return busiest_share(choose(constants, 2048, top_k, torch.Generator().manual_seed(0)), len(constants), part)


@functools.cache
def _fitted_constants(experts: int, top_k: int) -> torch.Tensor:
    quantiles = torch.special.ndtri((torch.arange(experts) + 0.5) / experts)
    spreads = [step / 100 for step in range(200)]
    index = bisect.bisect(spreads, BUSIEST_QUARTER, key=lambda spread: _long_run_share(spread * quantiles, top_k, 0.25))
    return spreads[index] * quantiles


def _shares(choices: torch.Tensor, experts: int) -> list[str]:
    """The mean over the layers. Only the quarter is fitted, so the other parts check the fit."""
    layers, _, top_k = choices.shape
    cells = []
    for part in (0.125, 0.25, 0.5):
        real = sum(busiest_share(one, experts, part) for one in choices) / layers
        cells.append(f"{real:.1%} ({expected_share(experts, top_k, part):.1%})")
    return cells


def main() -> None:
    recorded = traces.record(traces.FITTED)
    choices = {name: torch.from_numpy(trace.choices).transpose(0, 1) for name, trace in recorded.items()}
    choices["all"] = torch.cat(list(choices.values()), dim=1)
    rows = [[name, *_shares(own, recorded["manual"].experts)] for name, own in choices.items()]
    header = ["Text", "Busiest eighth", "Busiest quarter", "Busiest half"]
    report.table("Shares of Granite's choices, and in brackets the fit's", header, rows)


if __name__ == "__main__":
    main()

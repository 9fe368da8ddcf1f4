"""How unevenly a real mixture uses its experts, as one number. `python -m bench.routing` fits it again.

An expert's logit is a constant of its own plus noise that differs for each token. Both are normal, and the skew is the
ratio of their deviations. Real neighbouring tokens also choose alike, which this leaves out.
"""

from pathlib import Path

import torch
import transformers

from bench import report

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SKEW = 0.6  # for which the busiest quarter of Granite's 32 experts gets its real 49% of the choices
_SAMPLES = {"prose": "README.md", "code": "src/potluck/inference/scheduler.py"}
_TOKENS = 384  # of each sample


def preferences(experts: int, generator: torch.Generator, skew: float = SKEW) -> torch.Tensor:
    """Each expert's constant, in deviations of the noise."""
    quantiles = torch.special.ndtri((torch.arange(experts) + 0.5) / experts)
    return skew * quantiles[torch.randperm(experts, generator=generator)]


def choose(constants: torch.Tensor, tokens: int, top_k: int, generator: torch.Generator) -> torch.Tensor:
    return (constants + torch.randn(tokens, len(constants), generator=generator)).topk(top_k).indices


def busiest_share(choices: torch.Tensor, experts: int, part: float) -> float:
    """The share of a layer's choices that goes to this part of its experts."""
    counts = choices.flatten().bincount(minlength=experts)
    return float(counts.topk(round(part * experts)).values.sum() / counts.sum())


def _granite_choices(text: str, model: transformers.PreTrainedModel) -> torch.Tensor:
    """(layers, tokens, top_k)."""
    tokens = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids[:, :_TOKENS]
    choices = []

    def record(block: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        (weight,) = block.router.parameters()
        choices.append((inputs[0][0].float() @ weight.float().T).topk(model.config.num_experts_per_tok).indices)

    hooks = [layer.block_sparse_moe.register_forward_pre_hook(record) for layer in model.model.layers]
    with torch.inference_mode():
        model.model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(choices)


def _fit(choices: torch.Tensor, experts: int) -> list[str]:
    """The skew with which the busiest quarter gets as much as it really does. The other parts check the fit."""
    layers, tokens, top_k = choices.shape

    def shares(of: torch.Tensor) -> list[float]:
        return [sum(busiest_share(one, experts, part) for one in of) / layers for part in (0.125, 0.25, 0.5)]

    def made_up(skew: float) -> list[float]:
        generator = torch.Generator().manual_seed(0)
        return shares(
            torch.stack([choose(preferences(experts, generator, skew), tokens, top_k, generator) for _ in choices])
        )

    real = shares(choices)
    skew = min((step / 20 for step in range(40)), key=lambda skew: abs(made_up(skew)[1] - real[1]))
    return [f"{skew:.2f}", *(f"{one:.1%} ({fitted:.1%})" for one, fitted in zip(real, made_up(skew), strict=True))]


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    root = Path(__file__).parent.parent
    choices = {name: _granite_choices((root / path).read_text(), model) for name, path in _SAMPLES.items()}
    choices["both"] = torch.cat(list(choices.values()), dim=1)
    rows = [[name, *_fit(own, model.config.num_local_experts)] for name, own in choices.items()]
    header = ["Text", "Skew", "Busiest eighth", "Busiest quarter", "Busiest half"]
    report.table("Shares of Granite's choices, and in brackets the fit's", header, rows)


if __name__ == "__main__":
    main()

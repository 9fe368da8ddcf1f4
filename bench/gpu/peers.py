"""accelerate and peft on the same checkpoint, with the settings that make each fastest."""

import time
from collections.abc import Iterator

import torch
import transformers

from bench.gpu.meters import Figures, Peaks
from bench.gpu.rows import PROMPT_TOKENS, TRAINING_STEPS, training_figures
from bench.gpu.setting import Row, Setting
from bench.tools import sample_text
from potluck.backends.cuda.backend import Cuda
from potluck.units import GIB


class _Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def offload(setting: Setting, row: Row) -> Iterator[Figures]:
    """Its weights get all the budget but the context's share, and those that do not fit stay in RAM."""
    peaks, clock = Peaks(setting), _Clock()
    memory = {"cpu": 64 * GIB} | ({} if setting.is_rehearsal else {0: row.vram_bytes - Cuda.runtime_bytes})
    model = _load(setting, row, device_map="auto", max_memory=memory)
    model.generation_config.eos_token_id = None
    prompt = _tokens(setting, row)[None, :PROMPT_TOKENS]
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, do_sample=False, max_new_tokens=row.tokens, streamer=clock)
    fastest_s = min(later - earlier for earlier, later in zip(clock.times[1:], clock.times[2:], strict=False))
    yield {"tokens_per_s": 1 / fastest_s, "vram_bytes": row.vram_bytes} | peaks.figures()


def train(setting: Setting, row: Row) -> Iterator[Figures]:
    """No cap and no recomputation, with the base and the adapter in bf16, and torch's fused optimiser."""
    import peft

    peaks, lines = Peaks(setting), []
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    base = _load(setting, row, device_map=setting.device)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=5e-4, weight_decay=0, fused=True)
    examples, tokens = setting.batch
    for batch in _tokens(setting, row)[: TRAINING_STEPS * examples * tokens].view(-1, examples, tokens):
        start = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        value = loss.item()  # which waits for all the step
        lines.append({"loss": value, "tokens": batch.numel(), "seconds": time.perf_counter() - start})
    yield training_figures(lines) | peaks.figures()


def _load(setting: Setting, row: Row, **placing: object) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(row.path(setting.folder), dtype=torch.bfloat16, **placing)


def _tokens(setting: Setting, row: Row) -> torch.Tensor:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(row.path(setting.folder))
    return torch.tensor(tokenizer(sample_text(None))["input_ids"], device=setting.device)

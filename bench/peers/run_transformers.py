"""Greedy decoding with transformers, and accelerate's offload if the job has `max_memory`. Reads the job as JSON."""

import json
import sys
import tempfile
import time

import torch
import transformers


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: torch.Tensor) -> None:
        self.times += [time.perf_counter()] * (value.numel() if self.times else 1)

    def end(self) -> None:
        pass


job = json.load(sys.stdin)
torch.set_num_threads(job["threads"])
settings = job["settings"]
draft = settings.pop("draft", None)
with tempfile.TemporaryDirectory(dir=job["scratch"]) as scratch:
    if "max_memory" in settings:
        settings |= {"device_map": "auto", "max_memory": {"cpu": settings["max_memory"]}, "offload_folder": scratch}
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **settings)
    if draft and model.device.type == "meta":  # assisted decoding fails unless the embedding is in memory
        places = {"model.layers": "disk"} | dict.fromkeys(["model.embed_tokens", "model.norm", "lm_head"], "cpu")
        settings["device_map"] = places | {"model.rotary_emb": "cpu"}
        model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **settings)
    model.generation_config.eos_token_id = None
    prompt, clock = torch.tensor([job["prompt"]]), Clock()
    assistant = draft and transformers.AutoModelForCausalLM.from_pretrained(draft, dtype=settings["dtype"])
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=job["count"],
        streamer=clock,
        assistant_model=assistant,
    )
rate = (len(clock.times) - 2) / (clock.times[-1] - clock.times[1])
print(json.dumps({"token_ids": out[0, prompt.shape[1] :].tolist(), "decode_tokens_per_s": rate}))

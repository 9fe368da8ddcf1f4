"""LoRA with peft in float32, on the windows that it is given. Prints the seconds and the loss of each step."""

import json
import resource
import sys
import time

import peft
import torch
import transformers

job = json.load(sys.stdin)
model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimiser = torch.optim.AdamW(trained, lr=job["lr"], weight_decay=0, fused=True)
lines = []
for window in job["windows"]:
    start, ids = time.perf_counter(), torch.tensor([window])
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimiser.step()
    optimiser.zero_grad()
    lines.append({"seconds": time.perf_counter() - start, "tokens": len(window), "loss": loss.item()})
print(json.dumps({"steps": lines, "peak_ram_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10}))

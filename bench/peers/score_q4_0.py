"""Perplexity in stock transformers, with the weights of every linear layer rounded to Q4_0. Reads a job as JSON."""

import json
import math
import sys

import gguf
import torch
import transformers

job, kind = json.load(sys.stdin), gguf.GGMLQuantizationType.Q4_0
model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).requires_grad_(False)
for module in model.modules():
    if isinstance(module, torch.nn.Linear):
        rounded = gguf.dequantize(gguf.quantize(module.weight.numpy(), kind), kind)
        module.weight = torch.nn.Parameter(torch.from_numpy(rounded), requires_grad=False)
windows = [window[None] for window in torch.tensor(job["tokens"]).split(job["seq_len"]) if len(window) > 1]
total = sum(float(model(window, labels=window).loss) * (window.numel() - 1) for window in windows)
print(json.dumps({"perplexity": math.exp(total / sum(window.numel() - 1 for window in windows))}))

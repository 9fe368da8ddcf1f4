"""A mixture of experts four times the size of its budget, fed random tokens one at a time."""

import json
import sys
import time
from argparse import Namespace
from collections import defaultdict
from statistics import median

import torch

import potluck
from bench import rates, report
from bench.cap import drop_from_page_cache, run_json
from potluck.memory.process import peak_resident_bytes
from potluck.model.experts import PagedExperts
from potluck.model.forward_batch import ForwardBatch

CAP_MIB = 1024
TOKENS = 128
SHAPE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 7,
}


def run(options: Namespace) -> None:
    import transformers  # not at the top, as the process that is measured imports this file too

    from bench.checkpoints import random_checkpoint
    from bench.tools import Tools

    with random_checkpoint(transformers.Qwen3MoeConfig(**SHAPE), Tools(options.model).tokenizer) as tools:
        runs, disk = [], []
        for _ in range(options.rounds):
            drop_from_page_cache(tools.files)
            disk.append(rates.disk_rate(tools.files))
            runs.append(run_json([sys.executable, "-m", "bench.experts", tools.folder], CAP_MIB))
    read, active = median(one["bytes_read"] for one in runs), runs[0]["active_bytes"]
    share = median(one["bytes_read"] / one["seconds"] for one in runs) / median(disk)
    row = [
        f"{tools.size_bytes / 1e9:.1f} GB",
        str(min(one["experts_used"] for one in runs)),
        f"{TOKENS / median(one['seconds'] for one in runs):.1f}",
        f"{read / TOKENS / active:.2f}x (target at most 1.20x{'' if read / TOKENS <= 1.2 * active else ', MISSED'})",
        report.against(share, 0.7, "{:.0%}") + f" of {median(disk) / 1e9:.1f} GB/s",
        report.peak(runs, CAP_MIB),
    ]
    header = ["Size", "Fewest experts used in a layer", "Tokens/s", "Read against active weights", "Rate", "Peak RAM"]
    report.table(f"64 experts, 4 active, in {CAP_MIB} MiB, medians of {options.rounds}", header, [row])


def _measure(folder: str) -> dict:
    used, compute = defaultdict(set), PagedExperts.run
    PagedExperts.run = lambda layer, expert, x: used[layer].add(expert) or compute(layer, expert, x)
    with potluck.load(folder, ram=f"{CAP_MIB}MiB", device="cpu", draft="none") as model:
        pipeline = model._loaded.pipeline
        tokens = torch.randint(pipeline.vocabulary, (TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
        before, start = pipeline.reader.bytes_read, time.perf_counter()
        for position, token in enumerate(tokens):
            pipeline.forward([token], ForwardBatch.text(0, position, 1), [0])
        return {
            "seconds": time.perf_counter() - start,
            "bytes_read": pipeline.reader.bytes_read - before,
            "active_bytes": sum(layer.active_bytes for layer in (*pipeline._info.layers, pipeline._info.head)),
            "experts_used": min(map(len, used.values())),
            "peak_ram_bytes": peak_resident_bytes(),
        }


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))

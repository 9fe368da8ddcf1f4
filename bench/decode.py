"""Decoding speed beside llama.cpp and accelerate, and greedy tokens beside stock transformers in float32."""

from argparse import Namespace
from collections import defaultdict
from statistics import median

from bench import rates, report
from bench.tools import Tools, log

PROMPT = "Write a long story about a lighthouse keeper who finds a map."
# For each cap, the least speed as a multiple of the faster peer's, and as a share of the limit.
TARGETS = {1024: (1.1, 0.65), 2560: (2.0, None), None: (0.9, None)}


def run(options: Namespace) -> None:
    tools = Tools(options.model)
    stock = tools.peer("transformers", PROMPT, options.tokens, None, {"dtype": "float32"})["token_ids"]
    speeds, details = [], []
    for cap in options.caps:
        lead, share = TARGETS[cap]
        log(f"Decoding, {report.cap_name(cap)}")
        peers = {peer: tools.best_settings(peer, PROMPT, cap) for peer in options.peers}
        runs, links = defaultdict(list), []
        for _ in range(options.rounds):
            links.append(rates.disk_rate(tools.files) if cap else rates.ram_rate())
            runs["potluck"].append(tools.potluck(PROMPT, options.tokens, cap, first_run=True))
            for peer, settings in peers.items():
                count = min(options.tokens, options.peer_tokens) if cap else options.tokens
                runs[peer].append(tools.peer(peer, PROMPT, count, cap, settings))
            latest = ", ".join(f"{tool} {done[-1]['decode_tokens_per_s']:.2f}" for tool, done in runs.items())
            log(f"  {latest}; link {links[-1] / 1e9:.1f} GB/s")

        speed = {tool: median(one["decode_tokens_per_s"] for one in done) for tool, done in runs.items()}
        ours, limit = speed["potluck"], median(links) / max(1, tools.size_bytes - ((cap or 0) << 20))
        speeds.append([
            report.cap_name(cap),
            *(f"{value:.2f}" for value in speed.values()),
            report.against(ours / max(speed[peer] for peer in peers), lead, "{:.2f}x"),
            f"{limit:.2f} ({'disk' if cap else 'RAM'} at {median(links) / 1e9:.1f} GB/s)",
            report.against(ours / limit, share, "{:.0%}") if share else f"{ours / limit:.0%}",
        ])  # fmt: skip
        exact = all(one["token_ids"] == stock for one in runs["potluck"])
        details.append([
            report.cap_name(cap),
            f"all {len(stock)} equal" if exact else "DIFFERENT",
            report.peak(runs["potluck"], cap),
            *(", ".join(f"{key}={value}" for key, value in chosen.items()) or "defaults" for chosen in peers.values()),
        ])  # fmt: skip
    header = ["Memory", "potluck", *options.peers, "Against the faster", "Limit", "Share of the limit"]
    report.table(f"Decoding {tools.name}, tokens/s, medians of {options.rounds}", header, speeds)
    header = ["Memory", "Greedy tokens against stock", "Peak RAM", *(f"{peer}'s settings" for peer in options.peers)]
    report.table("The same runs", header, details)

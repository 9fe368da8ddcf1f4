"""Exact decoding with drafts, beside the peers with and without their own."""

from argparse import Namespace
from collections import defaultdict
from statistics import geometric_mean, median

from bench import report
from bench.cap import RunFailed
from bench.tools import Tools, log

PROMPTS = {
    "prose": "Explain in detail how vaccines train the immune system.",
    "code": "Write a Python class for a binary search tree, with insert, search and delete.",
    "story": "Write a long story about a lighthouse keeper who finds a map.",
    "maths": "A train goes 120 km at 60 km/h, 90 km at 45 km/h and 200 km at 80 km/h. Work out its mean speed.",
}
TOKENS = 128
TARGETS = {1024: 3.0, 2560: 5.0}  # times the faster peer without a draft
NEVER_BELOW = 0.95  # times --draft none, on any one prompt


def run(options: Namespace) -> None:
    """Under a cap and without a draft, every token reads the same bytes, so a few tokens of two prompts suffice."""
    tools, small = Tools(options.model), Tools(options.draft)
    tools.make_self_draft()
    for cap in options.caps:
        ours = {f"potluck --draft {small.name}": small.folder} if cap == 1024 else {}
        ours |= {"potluck --draft auto": "auto"}
        peers = {peer: tools.best_settings(peer, PROMPTS["story"], cap) for peer in options.peers} if cap else {}
        runs: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
        for _ in range(options.rounds):
            for index, (kind, prompt) in enumerate(PROMPTS.items()):
                for name, draft in ours.items():
                    if len(ours) == 1 or draft != "auto" or kind == "story":  # here auto picks the same small model
                        runs[name][kind].append(tools.potluck(prompt, TOKENS, cap, draft=draft))
                plain = not cap or index % 2 == 0
                if plain:
                    count = options.peer_tokens if cap else TOKENS
                    runs["potluck --draft none"][kind].append(tools.potluck(prompt, count, cap))
                for peer, settings in peers.items():
                    if plain:
                        runs[peer][kind].append(tools.peer(peer, prompt, options.peer_tokens, cap, settings))
                    try:
                        drafting = tools.with_draft(peer, PROMPTS["story"], cap, small)
                        result = tools.peer(peer, prompt, options.peer_draft_tokens, cap, drafting)
                        runs[f"{peer} with {small.name}"][kind].append(result)
                    except RunFailed as failure:
                        log(f"  {peer} with a draft: {failure}")
                latest = {name: done[kind][-1] for name, done in runs.items() if kind in done}
                log(
                    f"  {kind}: "
                    + ", ".join(f"{name} {one['decode_tokens_per_s']:.2f}" for name, one in latest.items())
                )
        _show(runs, list(ours), list(peers), cap, options.rounds)


def _show(runs: dict[str, dict[str, list]], ours: list[str], peers: list[str], cap: int | None, rounds: int) -> None:
    speeds = {
        name: {kind: median(one["decode_tokens_per_s"] for one in done) for kind, done in kinds.items()}
        for name, kinds in runs.items()
        if kinds
    }
    means = {name: geometric_mean(kinds.values()) for name, kinds in speeds.items()}
    plain, rows = runs["potluck --draft none"], []
    for name, kinds in speeds.items():
        verdicts = []
        if name in ours:
            if peers and len(kinds) == len(PROMPTS):
                lead = means[name] / max(means[peer] for peer in peers)
                verdicts.append(report.against(lead, TARGETS[cap], "{:.1f}x") + " the peer")
                others = [mean for other, mean in means.items() if other.startswith(tuple(peers))]
                verdicts.append(report.against(means[name] / max(others), 1, "{:.1f}x") + " any peer's best")
            none = speeds["potluck --draft none"]
            worst = min(speed / none.get(kind, means["potluck --draft none"]) for kind, speed in kinds.items())
            verdicts.append("at worst " + report.against(worst, NEVER_BELOW, "{:.2f}x") + " no draft")
            references = {kind: done[0]["token_ids"] for kind, done in plain.items()}
            same = all(
                one["token_ids"][: len(ids)] == ids
                for kind, ids in references.items()
                for one in runs[name].get(kind, ())
            )
            verdicts += [] if same else ["DIFFERENT TOKENS"]
            verdicts.append("peak " + report.peak([one for done in runs[name].values() for one in done], cap))
        cells = [f"{kinds[kind]:.2f}" if kind in kinds else "" for kind in PROMPTS]
        rows.append([name, *cells, f"{means[name]:.2f}", "; ".join(verdicts)])
    title = f"Drafting, {report.cap_name(cap)}, tokens/s, medians of {rounds}"
    report.table(title, ["Tool", *PROMPTS, "Geometric mean", "Against the targets"], rows)

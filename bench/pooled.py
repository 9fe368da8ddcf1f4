"""A pool on loopback beside one machine: with too little memory, with ample memory, and with a member killed."""

import time
from argparse import Namespace
from statistics import median

import potluck
from bench import report
from bench.decode import PROMPT
from bench.pools import Pool, open_pool
from bench.tools import Tools, log

_CAP_MIB, _KILL_AFTER = 2048, 16


def run(options: Namespace) -> None:
    tools, rows = Tools(options.model), []
    for names, cap_mib, target in (("abc", _CAP_MIB, 2), ("ab", None, 0.85)):
        with open_pool(tools.folder) as pool:
            layers = pool.fill(names, cap_mib=cap_mib)
            pooled, alone = [], []
            for _ in range(options.rounds):
                pooled.append(tools.potluck(PROMPT, options.tokens, cap_mib, "--pool", pool.invite))
                alone.append(tools.potluck(PROMPT, options.tokens, cap_mib))
                log(f"  pool {pooled[-1]['decode_tokens_per_s']:.2f}, alone {alone[-1]['decode_tokens_per_s']:.2f}")
            ours, one = (median(run["decode_tokens_per_s"] for run in runs) for runs in (pooled, alone))
            same = all(run["token_ids"] == alone[0]["token_ids"] for run in pooled)
            failure = _kill(pool, options.tokens, alone[0]["token_ids"]) if cap_mib else None
            peaks = [{"peak_ram_bytes": pool.parties[name].memory_bytes("VmHWM")} for name in names if name != "b"]
        rows.append([
            f"{len(names)} members, {report.cap_name(cap_mib)}", "+".join(str(len(own)) for own in layers.values()),
            f"{ours:.2f}", f"{one:.2f}", report.against(ours / one, target, "{:.2f}x"), "equal" if same else "DIFFER",
            report.peak(peaks, cap_mib),
        ])  # fmt: skip
        if failure:
            print(failure, flush=True)
    header = ["Pool", "Layers", "Tokens/s", "One machine", "Ratio", "Tokens", "A member's peak"]
    report.table(f"No draft, medians of {options.rounds}", header, rows)


def _kill(pool: Pool, count: int, expected: list[int]) -> str:
    with potluck.load(pool.model, pool=pool.invite, draft="none", device="cpu") as model:
        stream, times = model.stream(PROMPT, max_tokens=count, temperature=0, ignore_eos=True), []
        for _ in stream:
            times.append(time.monotonic())
            if len(times) == _KILL_AFTER:
                pool.parties["b"].process.kill()
    killed, host = times[_KILL_AFTER - 1], pool.parties["host"]
    loading_s = host.said("ready", killed) - host.said("Layers", killed)
    gap_s = times[_KILL_AFTER] - killed
    same = "the same" if stream.completion.token_ids == expected else "OTHER"
    return (
        f"\nA member killed after {_KILL_AFTER} tokens: {same} tokens, which resumed after {gap_s:.1f} s. Loading took "
        f"{loading_s:.1f} s, and the rest {report.at_most(gap_s - loading_s, 10, '{:.1f} s')}."
    )

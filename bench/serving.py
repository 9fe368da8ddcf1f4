"""The server: what eight clients gain by sharing passes, and a thousand mixed requests, a tenth of them abandoned."""

import contextlib
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from bench import report
from bench.cap import capped, drop_from_page_cache
from bench.pools import POTLUCK, Party
from bench.tools import WORK, Tools

_CLIENTS, _CAP_MIB, _SMALL_CAP_MIB, _REQUESTS = 8, 1536, 1024, 1000
GREEDY = {"model": "", "temperature": 0, "extra_body": {"ignore_eos": True}}


def run(options: Namespace) -> None:
    _share(Tools(options.model), options.tokens)
    _endure(Tools(options.draft))


@contextlib.contextmanager
def served(
    tools: Tools, cap_mib: int, draft: str = "none", checkout: Path | None = None
) -> Iterator[tuple[openai.OpenAI, Party]]:
    """With a `checkout` it is that one's potluck, with its own cache."""
    variables = [f"PYTHONPATH={checkout / 'src'}", f"POTLUCK_CACHE={WORK / 'baseline-cache'}"] if checkout else []
    drop_from_page_cache(tools.files)
    with capped(cap_mib) as prefix:
        command = [*prefix, "env", *variables, *POTLUCK, "serve", tools.folder, "--listen", "127.0.0.1:0"]
        server = Party([*command, "--ram", f"{cap_mib}MiB", "--draft", draft, "--device", "cpu"])
        try:
            while not server.said("/v1"):
                assert server.process.poll() is None, server.lines
                time.sleep(0.1)
            yield openai.OpenAI(base_url=server.lines[-1][1], api_key="none", max_retries=0), server
        finally:
            server.kill()


def _share(tools: Tools, tokens: int) -> None:
    rates = []
    with served(tools, _CAP_MIB) as (client, server), ThreadPoolExecutor(_CLIENTS) as threads:

        def ask(number: int) -> int:
            messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
            return client.chat.completions.create(
                messages=messages, max_tokens=tokens, **GREEDY
            ).usage.completion_tokens

        for numbers in ([_CLIENTS], range(_CLIENTS)):
            start = time.perf_counter()
            rates.append(sum(threads.map(ask, numbers)) / (time.perf_counter() - start))
        peak = report.peak([{"peak_ram_bytes": server.memory_bytes("VmHWM")}], _CAP_MIB)
    row = [*(f"{rate:.2f}" for rate in rates), report.against(rates[1] / rates[0], 5, "{:.1f}x"), peak]
    title = f"{tools.name} in {_CAP_MIB} MiB, {tokens} tokens each: tokens/s in all, prompts included"
    report.table(title, ["One client", str(_CLIENTS), "Ratio", "Peak"], [row])


def _endure(tools: Tools) -> None:
    with served(tools, _SMALL_CAP_MIB) as (client, server), ThreadPoolExecutor(_CLIENTS) as threads:

        def is_lost(number: int) -> bool:
            chance = random.Random(number)
            text, count, abandoned = f"{number} is", chance.randint(1, 8), not number % 10
            named = GREEDY | {"max_tokens": 999 if abandoned else count, "stream": abandoned or chance.random() < 0.5}
            named |= {"stream_options": {"include_usage": True}} if named["stream"] else {}
            if chance.random() < 0.3:
                answer = client.chat.completions.create(messages=[{"role": "user", "content": text}], **named)
            else:
                answer = client.completions.create(prompt=text, logprobs=chance.choice([None, 3]), **named)
            if abandoned:
                next(answer), next(answer), answer.close()
            return not abandoned and (list(answer)[-1] if named["stream"] else answer).usage.completion_tokens != count

        lost, sizes = 0, []
        for start in range(0, _REQUESTS, _REQUESTS // 10):
            lost += sum(threads.map(is_lost, range(start, start + _REQUESTS // 10)))
            sizes.append(server.memory_bytes() >> 20)
        peak = report.peak([{"peak_ram_bytes": server.memory_bytes("VmHWM")}], _SMALL_CAP_MIB)
    print(
        f"\n{tools.name}: {lost} of {_REQUESTS} requests lost (target 0). MiB after each tenth: {sizes}; peak {peak}."
    )

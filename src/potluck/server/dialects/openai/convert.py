"""From a request's body to what the engine runs, and to the reply that will be filled in."""

import threading
from dataclasses import replace
from functools import lru_cache

from potluck.errors import UsageError
from potluck.inference.loader import Loader
from potluck.inference.request import Request
from potluck.options import GenerationOptions
from potluck.server.dialects.openai.requests import MOST_CHOICES, Body, ChatBody
from potluck.server.dialects.openai.responses import Reply

_COMPLETION_TOKENS = 16  # OpenAI's default


class Converter:
    """`defaults` are the command's own options, for what a request leaves out."""

    def __init__(self, loader: Loader, name: str, defaults: GenerationOptions) -> None:
        self.name, self._loader, self._defaults = name, loader, defaults
        self._lock = threading.Lock()
        self._spell = lru_cache(4096)(loader.prompter.spell)

    def prepare(self, body: Body) -> tuple[list[Request], Reply]:
        options = replace(self._defaults, **body.settings())
        with self._lock:  # one at a time, as a long text takes memory to tokenise
            if isinstance(body, ChatBody):
                messages = [message.for_template() for message in body.messages]
                system = None if messages[0]["role"] == "system" else options.system
                tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
                options = replace(options, system=system, tools=tools)
                firsts = [self._loader.request(messages, options)]
                top = body.top_logprobs if body.logprobs else None
            else:
                if len(body.prompt) * body.n > MOST_CHOICES:
                    raise UsageError(f"a request can have up to {MOST_CHOICES} choices, over all its prompts.")
                options = replace(options, system=None, raw=True, max_tokens=options.max_tokens or _COMPLETION_TOKENS)
                firsts = [self._loader.request(prompt, options) for prompt in body.prompt]
                top = body.logprobs
        requests = [
            replace(one, top_scores=top, sampling=replace(one.sampling, seed=one.sampling.seed + number))
            for one in firsts
            for number in range(body.n)
        ]
        return requests, Reply(self.name, body, requests, self._spell)

"""From a request's body to what the engine runs, and to the reply that will be filled in."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from potluck.api import make_request
from potluck.errors import UsageError
from potluck.inference.loader import Loader
from potluck.inference.scheduler import Request
from potluck.server.dialects.openai.requests import MOST_CHOICES, ChatForm, CompletionForm
from potluck.server.dialects.openai.responses import Reply

_COMPLETION_TOKENS = 16  # OpenAI's default


class Converter:
    """`settings` are the command's own, for what a request leaves out."""

    def __init__(self, loader: Loader, name: str, settings: Mapping[str, Any]) -> None:
        self.name, self._loader, self._lock = name, loader, threading.Lock()
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._spell = lru_cache(4096)(loader.prompter.spell)
        self._system = self._settings.pop("system", None)

    def prepare(self, form: ChatForm | CompletionForm) -> tuple[list[Request], Reply]:
        settings, tools = self._settings | form.settings(), list[Any]()
        with self._lock:  # one at a time, as a long text takes memory to tokenise
            if isinstance(form, ChatForm):
                tools = [tool.model_dump(exclude_none=True) for tool in form.tools]
                messages = [message.for_a_template() for message in form.messages]
                system = None if messages[0]["role"] == "system" else self._system
                firsts = [make_request(self._loader, messages, system=system, tools=tools, **settings)]
                top = form.top_logprobs if form.logprobs else None
            else:
                prompts, top = form.prompt, form.logprobs
                if len(prompts) * form.n > MOST_CHOICES:
                    raise UsageError(f"a request can have up to {MOST_CHOICES} choices, over all its prompts.")
                settings = {"max_tokens": _COMPLETION_TOKENS} | settings
                firsts = [make_request(self._loader, prompt, raw=True, **settings) for prompt in prompts]
        requests = [
            replace(one, top_scores=top, sampling=replace(one.sampling, seed=one.sampling.seed + number))
            for one in firsts
            for number in range(form.n)
        ]
        names, counts = {tool["function"]["name"] for tool in tools}, [len(one.tokens) for one in firsts]
        most_calls = None if form.parallel_tool_calls else 1
        return requests, Reply(
            self.name,
            isinstance(form, ChatForm),
            counts,
            form.n,
            top is not None,
            names,
            self._spell,
            form.stream,
            most_calls,
        )

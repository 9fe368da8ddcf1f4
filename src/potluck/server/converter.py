"""From a query to the requests that the engine runs."""

import threading
from dataclasses import replace
from functools import lru_cache

from potluck.errors import UsageError
from potluck.inference.loader import Loader
from potluck.inference.request import Request
from potluck.options import GenerationOptions
from potluck.server.dialects.dialect import ModelFacts
from potluck.server.dialects.query import Query, tool
from potluck.server.transcriber import Transcriber


class Converter:
    """`defaults` are the command's own options, for what a query leaves out."""

    def __init__(self, loader: Loader, defaults: GenerationOptions) -> None:
        self._loader, self._defaults = loader, defaults
        self._lock = threading.Lock()  # one prompt at a time, as a long text takes memory to tokenise
        self._spell = lru_cache(4096)(loader.prompter.spell)

    def facts(self, name: str, size_bytes: int) -> ModelFacts:
        prompter = self._loader.prompter
        template = prompter.tokenizer.get_chat_template() if prompter.has_template else None
        family = self._loader.files.meta.config.model_type
        reasons = any(word in (template or "") for word in ("think", "THINK", "analysis"))
        return ModelFacts(name, family, prompter.context, size_bytes, template, self._takes_tools(), reasons)

    def prepare(self, query: Query) -> tuple[list[Request], list[Transcriber]]:
        """A request for each choice, and what turns its outputs into events."""
        options = self._options(query)
        with self._lock:
            firsts = self._requests(query, options)
        requests = [
            replace(one, top_scores=query.top_scores, sampling=replace(one.sampling, seed=one.sampling.seed + number))
            for one in firsts
            for number in range(query.choices)
        ]
        return requests, [
            Transcriber(choice, self._spell, options.parallel_tool_calls) for choice in range(len(requests))
        ]

    def count(self, query: Query) -> int:
        with self._lock:
            return sum(len(one.tokens) for one in self._requests(query, self._options(query)))

    def _options(self, query: Query) -> GenerationOptions:
        options = replace(self._defaults, **{name: value for name, value in query.options.items() if value is not None})
        options = replace(options, max_tokens=options.max_tokens or query.default_max_tokens)
        if not query.messages:
            return replace(options, system=None, raw=True)
        if options.tool_choice == "none":
            options = replace(options, tools=())
        return replace(options, system=None) if query.messages[0].role == "system" else options

    def _requests(self, query: Query, options: GenerationOptions) -> list[Request]:
        if query.prefill:
            raise UsageError("potluck cannot continue an assistant's message. End the chat with another's.")
        if query.messages:
            return [self._loader.request([message.for_template() for message in query.messages], options)]
        return [self._loader.request(text, options) for text in query.texts if isinstance(text, str)]

    def _takes_tools(self) -> bool:
        try:
            self._loader.request("Hello", GenerationOptions(tools=[tool("look", "Looks.", _NO_PARAMETERS)]))
        except UsageError:
            return False
        return self._loader.prompter.has_template


_NO_PARAMETERS = {"type": "object", "properties": {}}

"""From a query to the requests that the engine runs."""

from dataclasses import replace
from functools import lru_cache

from potluck.data.prompts import Prompt, TokenIds
from potluck.errors import ContextLengthError
from potluck.inference.loader import Loader
from potluck.inference.request import Request
from potluck.options import GenerationOptions
from potluck.server.dialects.dialect import ModelFacts
from potluck.server.dialects.query import Query
from potluck.server.transcriber import Echo, Transcriber


class Converter:
    """`defaults` are the command's own options, for what a query leaves out."""

    def __init__(self, loader: Loader, defaults: GenerationOptions) -> None:
        self._loader, self._prompter, self._defaults = loader, loader.prompter, defaults
        self._spell = lru_cache(4096)(loader.prompter.spell)

    def facts(self, name: str, size_bytes: int) -> ModelFacts:
        prompter = self._prompter
        template = prompter.tokenizer.get_chat_template() if prompter.has_template else None
        family = self._loader.files.meta.config.model_type
        reasons = prompter.reply_format.reasoning is not None
        return ModelFacts(name, family, prompter.context, size_bytes, template, prompter.has_template, reasons)

    def prepare(self, query: Query) -> tuple[list[Request], list[Transcriber]]:
        """A request for each choice, and what turns its outputs into events."""
        options = self._options(query)
        scores_prompt = query.echo and query.top_scores is not None
        requests: list[Request] = []
        transcribers = []
        for prompt in _prompts(query):
            first = self._loader.request(prompt, options)
            first = replace(first, top_scores=query.top_scores, prompt_scores=scores_prompt)
            if query.options.get("max_tokens") == 0:
                first = replace(first, max_tokens=0)
            echo = self._echo(prompt, first) if query.echo else None
            for number in range(query.choices):
                transcribers.append(Transcriber(len(requests), self._spell, options.parallel_tool_calls, echo))
                requests.append(replace(first, sampling=replace(first.sampling, seed=first.sampling.seed + number)))
        return requests, transcribers

    def count(self, query: Query) -> int:
        """The tokens of a chat."""
        options = self._options(query)
        (chat,) = _prompts(query)
        try:
            return len(self._loader.request(chat, options).tokens)
        except ContextLengthError:
            assert not isinstance(chat, TokenIds)
            return self._prompter.count(chat, options)

    def _options(self, query: Query) -> GenerationOptions:
        given = {name: value for name, value in query.options.items() if value is not None}
        given["max_tokens"] = given.get("max_tokens") or self._defaults.max_tokens or query.default_max_tokens
        given["prefill"] = query.prefill
        given["chat_template_kwargs"] = self._defaults.template_kwargs_under(given)
        if given.get("top_p") == 0:  # which leaves only the likeliest token
            given |= {"top_p": None, "temperature": 0}
        if given.get("tool_choice") == "none":
            given["tools"] = ()
        if not query.messages:
            given |= {"system": None, "raw": True, "chat_template_kwargs": None}
        elif query.messages[0].role == "system":
            given["system"] = None
        return replace(self._defaults, **given)

    def _echo(self, prompt: Prompt | TokenIds, request: Request) -> Echo:
        if not isinstance(prompt, str):
            prompt = self._prompter.tokenizer.decode(request.tokens, clean_up_tokenization_spaces=False)
        return Echo(str(prompt), request.tokens[0], request.prompt_scores)


def _prompts(query: Query) -> list[Prompt | TokenIds]:
    if query.messages:
        return [[message.for_template() for message in query.messages]]
    return [text if isinstance(text, str) else TokenIds(text) for text in query.texts]

"""One chat template of a tokenizer."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from potluck.errors import UsageError, first_line

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]


class Template:
    def __init__(self, tokenizer: Any, source: str, model_name: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        self.title = f"the chat template of {model_name}"

    def render(self, messages: Sequence[Message], cue: bool = False, tools: Tools = (), **variables: Any) -> str:
        """With `cue`, the text ends with what asks for the assistant's turn."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                list(tools) or None,
                chat_template=self.source,
                add_generation_prompt=cue,
                tokenize=False,
                **variables,
            )
        except Exception as error:
            raise UsageError(f"{self.title} refused the {'prompt' if cue else 'chat'}: {first_line(error)}.") from error

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names in its code, other than those of attributes and filters."""
        names, before = set(), ""
        with contextlib.suppress(jinja2.TemplateError):  # rendering reports it
            for _, kind, text in jinja2.Environment().lex(self.source):
                if kind == "name" and before not in (".", "|"):
                    names.add(text)
                before = text.strip() or before
        return frozenset(names)

    @cached_property
    def added_tokens(self) -> Mapping[str, int]:
        return self.tokenizer.get_added_vocab()

    def knows(self, marker: str) -> bool:
        return marker in self.source or marker in self.added_tokens

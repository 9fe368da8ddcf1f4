"""From a request's options to its grammar, within the budget. llguidance is imported for the first that needs one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from potluck.data.prompts import Prepared, Prompter
from potluck.data.replies.reply import Reply
from potluck.errors import BudgetError, UnsupportedError, UsageError
from potluck.inference.grammar.structure import Structure, structure_of
from potluck.inference.logits_processors import Constraint
from potluck.options import GenerationOptions
from potluck.units import MIB, format_size

if TYPE_CHECKING:
    from potluck.inference.grammar.constraint import Grammar
    from potluck.inference.grammar.vocabulary import Vocabulary

_CUE_TOKENS = 24  # enough for a marker that is spelt in bytes
_MOST_LARK_CHARACTERS = 1_000_000
# Allowances for the peaks of loading llguidance, building its tokenizer, and compiling.
_LIBRARY_BYTES, _BYTES_A_TOKEN, _BYTES_A_CHARACTER = 12 * MIB, 320, 500
_UNNOTICED_BYTES = 4 * MIB  # the budget's margin covers this much


class GrammarCompiler:
    """`room_bytes` tells the most RAM that can be had. What stays in use afterwards, the next pass finds by itself."""

    def __init__(self, prompter: Prompter, room_bytes: Callable[[], int]) -> None:
        self._prompter, self.room_bytes = prompter, room_bytes
        self._vocabulary: Vocabulary | None = None
        self._latest: Grammar | None = None  # the prompts of a batch share it
        self._lock = threading.Lock()

    def compile(
        self, options: GenerationOptions, prompt: Prepared, end_tokens: frozenset[int]
    ) -> Callable[[], Constraint] | None:
        """What starts the constraint of each answer, unless the answer is free."""
        cue = self._prompter.tokenizer.decode(prompt.tokens[-_CUE_TOKENS:], clean_up_tokenization_spaces=False)
        structure = structure_of(options, prompt.reply, cue)
        if not structure:
            return None
        ends = [token for token in end_tokens if 0 <= token < self._prompter.vocabulary]
        if not ends:
            raise UnsupportedError("this model has no end token, so it cannot give structured output.")
        from potluck.inference.grammar.constraint import GrammarConstraint

        ends.sort(key=lambda token: (token != self._prompter.end_token, token))
        return partial(GrammarConstraint, self._grammar(structure, prompt.reply), ends)

    def _grammar(self, structure: Structure, reply: Reply) -> "Grammar":
        from potluck.inference.grammar.constraint import Grammar
        from potluck.inference.grammar.replies import reply_grammar
        from potluck.inference.grammar.vocabulary import Vocabulary

        with self._lock:
            if not self._vocabulary:
                with self._borrow(_LIBRARY_BYTES + _BYTES_A_TOKEN * self._prompter.vocabulary):
                    self._vocabulary = Vocabulary(self._prompter)
            lark = reply_grammar(structure, reply, self._vocabulary.special)
            if len(lark) > _MOST_LARK_CHARACTERS:
                raise UsageError(f"{structure.name} is too large for this model's notation for calls.")
            if not self._latest or self._latest.lark != lark:
                with self._borrow(_BYTES_A_CHARACTER * len(lark)):
                    self._latest = Grammar(self._vocabulary, lark, structure.name)
            return self._latest

    @contextmanager
    def _borrow(self, size_bytes: int) -> Iterator[None]:
        if size_bytes <= _UNNOTICED_BYTES:  # which saves waiting for a pass to end
            yield
            return
        if size_bytes > self.room_bytes():
            lacking = format_size(size_bytes - self.room_bytes())
            raise BudgetError(f"structured output needs {lacking} more RAM than --ram leaves. Raise --ram.")
        with self._prompter.borrow(size_bytes):
            yield

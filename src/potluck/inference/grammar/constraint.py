"""A grammar that is known to compile, and one answer's way through it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import llguidance
import numpy as np

from potluck.errors import PotluckError, UsageError, first_line
from potluck.inference.grammar.vocabulary import Vocabulary

Result = TypeVar("Result")

_MOST_DIGITS = 20  # in a row, unless the schema needs more. It is enough for any 64-bit number
_MOST_FORCED_TOKENS = 64  # at a time
_MOST_FORCED_BYTES = 8192  # in a row. A schema that requires itself forces them without end
_LIMITS = llguidance.LLParserLimits(max_items_in_row=10_000, verbose_errors=False)  # four for each optional property


class Grammar:
    """`name` says in errors what it was made from."""

    def __init__(self, vocabulary: Vocabulary, lark: str, name: str) -> None:
        self.vocabulary, self.lark, self.name = vocabulary, lark, name
        try:
            GrammarConstraint(self, []).mask([])
        except PotluckError as error:
            raise UsageError(str(error)) from error

    def compile(self) -> llguidance.LLMatcher:
        """A matcher of its own. Copies of one would share a lexer, and with it their limits and their errors."""
        matcher = llguidance.LLMatcher(self.vocabulary.tokenizer, self.lark, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise UsageError(f"{self.name} cannot be compiled: {_reason(matcher.get_error())}.")
        return matcher


class GrammarConstraint:
    """Each result depends on the answer's tokens alone. The matcher is rolled back and forth to wherever they lead."""

    def __init__(self, grammar: Grammar, end_tokens: list[int]) -> None:
        """Where nothing but the end can follow, the first of `end_tokens` is forced."""
        self._grammar, self._size, self._end_tokens = grammar, grammar.vocabulary.size, end_tokens
        self._matcher = grammar.compile()
        self._held: list[int] = []

    def mask(self, answer: Sequence[int]) -> np.ndarray:
        token = answer[-1] if self._has_ended(answer) else self._next_forced(answer)
        if token is not None:
            return np.arange(self._size) == token
        bits = np.frombuffer(self._ask(answer, llguidance.LLMatcher.compute_bitmask), np.uint8)
        mask = np.unpackbits(bits, bitorder="little").view(bool)
        mask[self._end_tokens] = mask[self._size]
        return self._ending_number(answer, mask[: self._size])

    def forced(self, answer: Sequence[int]) -> list[int]:
        longer = list(answer)
        while len(longer) < len(answer) + _MOST_FORCED_TOKENS and not self._has_ended(longer):
            token = self._next_forced(longer)
            if token is None:
                break
            longer.append(token)
        return longer[len(answer) :]

    def allowed(self, answer: Sequence[int], guesses: Sequence[int]) -> int:
        if self._has_ended(answer):
            return 0
        return self._ask(answer, lambda matcher: matcher.validate_tokens(list(guesses)))

    def _ending_number(self, answer: Sequence[int], mask: np.ndarray) -> np.ndarray:
        """JSON puts no limit on digits, and a model can get stuck in them. If no letter may follow, it is a number."""
        vocabulary = self._grammar.vocabulary
        tail = vocabulary.tokenizer.decode_bytes(list(answer[-_MOST_DIGITS:]))[-_MOST_DIGITS:]
        if len(tail) < _MOST_DIGITS or not tail.isdigit() or mask[vocabulary.letters].any():
            return mask
        others = mask.copy()
        others[vocabulary.digits] = False
        return others if others.any() else mask

    def _has_ended(self, answer: Sequence[int]) -> bool:
        return bool(answer) and answer[-1] in self._end_tokens

    def _next_forced(self, answer: Sequence[int]) -> int | None:
        if self._ask(answer, llguidance.LLMatcher.is_stopped):
            return next(iter(self._end_tokens), None)
        if len(self._ask(answer, llguidance.LLMatcher.compute_ff_bytes)) > _MOST_FORCED_BYTES:
            raise self._error(f"it leaves no choice for more than {_MOST_FORCED_BYTES:,} bytes, and may never end")
        return next(iter(self._ask(answer, llguidance.LLMatcher.compute_ff_tokens)), None)

    def _ask(self, answer: Sequence[int], question: Callable[[llguidance.LLMatcher], Result]) -> Result:
        """An error is for good, and drafts may have used up the lexer's limit. So after one, ask a new matcher."""
        for _ in range(2):
            self._go_to(list(answer))
            result = question(self._matcher)
            if not self._matcher.is_error():
                return result
            error = self._matcher.get_error()
            self._matcher, self._held = self._grammar.compile(), []
        raise self._error(_reason(error))

    def _go_to(self, answer: list[int]) -> None:
        shared = min(len(answer), len(self._held))
        while answer[:shared] != self._held[:shared]:  # they differ only as far back as a draft is deep
            shared -= 1
        if shared < len(self._held):
            self._matcher.rollback(len(self._held) - shared)
        if shared < len(answer):
            self._matcher.consume_tokens(answer[shared:])
        self._held = answer

    def _error(self, reason: str) -> PotluckError:
        return PotluckError(f"no answer can follow {self._grammar.name}: {reason}.")


def _reason(error: str) -> str:
    """llguidance's message, without its places in the grammar and its advice on options that users cannot set."""
    if error.startswith("NoExtension"):
        return "no text satisfies it"
    if "regex parse error" in error:
        return "a pattern cannot be read: " + first_line(ValueError(error.partition("\nerror: ")[2]))
    if "oneOf constraints" in error:
        return "the branches of a oneOf may overlap. Use anyOf"
    return first_line(ValueError(error.rpartition("JSON schema: ")[2])).partition("; ")[0]

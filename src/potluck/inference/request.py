"""What a scheduler is asked, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from potluck.data.replies.parts import Part, ToolCall
from potluck.data.replies.reply import Reply
from potluck.inference.logits_processors import Constraint
from potluck.inference.sampler import Sampler
from potluck.inference.sampling import Score
from potluck.options import Sampling
from potluck.planner.decide import Workload

_LONG_ANSWER_TOKENS = 1024  # max_tokens is a ceiling, and few answers go past this


@dataclass(frozen=True)
class Request:
    """A prompt and its options, checked and ready to run."""

    tokens: list[int]
    sampling: Sampling
    max_tokens: int | None
    stops: tuple[str, ...]
    end_tokens: frozenset[int]
    top_scores: int | None = None  # the alternatives to give with each token's log-probability, if that is wanted
    prompt_scores: bool = False  # whether the prompt's own log-probabilities are wanted too
    reply: Reply = field(default_factory=Reply)  # how to parse the answer
    grammar: Callable[[], Constraint] | None = None  # compiled, it starts a constraint for each answer

    def new_sampler(self) -> Sampler:
        constraint = self.grammar() if self.grammar else None
        return Sampler(self.sampling, len(self.tokens), constraint, self.top_scores)

    @property
    def workload(self) -> Workload:
        return Workload(len(self.tokens), min(self.max_tokens or Workload.new_tokens, _LONG_ANSWER_TOKENS))


@dataclass(frozen=True)
class Completion:
    """A finished answer and what it cost. In a batch, the passes and the bytes were shared with other answers."""

    text: str
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    load_s: float
    first_token_s: float
    decode_tokens_per_s: float | None  # None if there was only one token
    passes: int
    bytes_read: int  # of weights, from the disk
    peak_ram_bytes: int
    cached_tokens: int = 0  # of the prompt's, those that came from the prefix cache
    reasoning_tokens: int = 0  # of `token_ids`
    stop_string: str | None = None  # the one that ended the answer
    reasoning: str = ""
    content: str = ""  # the answer without its reasoning and calls
    tool_calls: Sequence[ToolCall] = ()


@dataclass(frozen=True)
class Output:
    """What one step added to an answer."""

    text: str
    scores: Sequence[Score]
    completion: Completion | None
    tokens: int = 0
    parts: Sequence[Part] = ()  # the same text, parsed
    prompt_scores: Sequence[Score] = ()  # in the first output: for each of the prompt's tokens but the first

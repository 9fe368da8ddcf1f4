"""From one request's outputs to the events of its answer."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from potluck.data.replies import parts
from potluck.inference.request import Completion, Output
from potluck.inference.sampling import Score
from potluck.server.dialects.events import Call, Content, End, Event, Part, TokenScore

_LOST_CHARACTER = "\ufffd"  # how a token is spelled that holds only a part of a character


@dataclass(frozen=True)
class Echo:
    """A prompt that is given back before its answer."""

    text: str
    first_token: int  # which has no log-probability
    is_scored: bool


class Transcriber:
    """`spell` gives one token's text."""

    def __init__(self, choice: int, spell: Callable[[int], str], parallel_calls: bool, echo: Echo | None) -> None:
        self._choice, self._spell, self._parallel_calls, self._echo = choice, spell, parallel_calls, echo
        self._has_called = False
        self._offset = 0  # of the next token in the text

    def take(self, output: Output) -> Event | None:
        echo, self._echo = self._echo, None
        new = list(self._parts([Content(echo.text), *output.parts] if echo else output.parts))
        scores = self._echoed_scores(echo, output) if echo else []
        for score in output.scores:
            scores.append(self._score(score, self._offset))
            self._offset += len(scores[-1].text)
        end = self._end(output.completion) if output.completion else None
        return Event(self._choice, new, scores, end) if new or scores or end else None

    def _parts(self, parsed: Iterable[parts.Part]) -> Iterator[Part]:
        for part in parsed:
            if not isinstance(part, parts.ToolCall):
                if part.text:
                    yield part
            elif self._parallel_calls or not self._has_called:
                self._has_called = True
                yield Call(secrets.token_hex(5)[:9], part.name, part.arguments)  # Mistral's templates want nine

    def _echoed_scores(self, echo: Echo, output: Output) -> list[TokenScore]:
        self._offset = len(echo.text)
        if not echo.is_scored:
            return []
        spelled = [self._spell(token) for token in (echo.first_token, *(score.token for score in output.prompt_scores))]
        first, *offsets = find_offsets(spelled, echo.text)
        return [TokenScore(spelled[0], None, (), first), *map(self._score, output.prompt_scores, offsets)]

    def _score(self, score: Score, offset: int) -> TokenScore:
        top = tuple((self._spell(token), logprob) for token, logprob in score.top)
        return TokenScore(self._spell(score.token), score.logprob, top, offset)

    def _end(self, completion: Completion) -> End:
        speed = completion.decode_tokens_per_s
        is_cut = completion.finish_reason == "length"  # then more calls may have been coming
        return End(
            reason="tool_calls" if self._has_called and not is_cut else completion.finish_reason,
            stop_string=completion.stop_string,
            prompt_tokens=completion.prompt_tokens,
            cached_tokens=completion.cached_tokens,
            token_ids=completion.token_ids,
            reasoning_tokens=completion.reasoning_tokens,
            prompt_s=completion.first_token_s,
            decode_s=(len(completion.token_ids) - 1) / speed if speed else 0.0,
        )


def find_offsets(spelled: Iterable[str], text: str) -> Iterator[int]:
    """Where each token starts in a text, which lacks a start token and the space that some tokenizers put first.

    Tokens that hold parts of characters all get the offset at which their run starts.
    """
    position = skippable = 0
    for token in spelled:
        whole = token.replace(_LOST_CHARACTER, "")
        if position == 0 and not text.startswith(" "):
            whole = whole.removeprefix(" ")
        skippable += token.count(_LOST_CHARACTER)
        start = text.find(whole, position, position + skippable + len(whole)) if whole else -1
        yield max(start, position)
        if start >= 0:
            position, skippable = start + len(whole), int(token.endswith(_LOST_CHARACTER))

"""From one request's outputs to the events of its answer."""

import secrets
from collections.abc import Callable, Iterable, Iterator

from potluck.data.replies import parts
from potluck.inference.request import Completion, Output
from potluck.inference.sampling import Score
from potluck.server.dialects.events import Call, End, Event, Part, TokenScore


class Transcriber:
    """`spell` gives one token's text."""

    def __init__(self, choice: int, spell: Callable[[int], str], parallel_calls: bool) -> None:
        self._choice, self._spell, self._parallel_calls = choice, spell, parallel_calls
        self._has_called = False

    def take(self, output: Output) -> Event | None:
        new = list(self._parts(output.parts))
        scores = [self._score(score) for score in output.scores]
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

    def _score(self, score: Score) -> TokenScore:
        top = [(self._spell(token), logprob) for token, logprob in score.top]
        return TokenScore(self._spell(score.token), score.logprob, top)

    def _end(self, completion: Completion) -> End:
        speed = completion.decode_tokens_per_s
        return End(
            reason="tool_calls" if self._has_called else completion.finish_reason,
            stop_string=completion.stop_string,
            prompt_tokens=completion.prompt_tokens,
            cached_tokens=completion.cached_tokens,
            token_ids=completion.token_ids,
            reasoning_tokens=completion.reasoning_tokens,
            prompt_s=completion.first_token_s,
            decode_s=(len(completion.token_ids) - 1) / speed if speed else 0.0,
        )

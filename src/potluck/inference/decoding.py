"""One decoding step: speculative for a single request, or plain for a batch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from potluck.errors import StateLostError
from potluck.inference.backlog import Backlog
from potluck.inference.prefix_cache import CachedSequence
from potluck.inference.sampler import Choice, Draw, Sampler, choose, sampling_card
from potluck.inference.sampling import Score
from potluck.inference.speculative.controller import DraftController
from potluck.inference.speculative.drafters import Drafter, DraftRequest
from potluck.inference.speculative.tree import ROOT, Tree
from potluck.model.forward_batch import ForwardBatch
from potluck.model.pipeline import Pipeline
from potluck.progress import Progress, silent


@dataclass(eq=False)
class RequestState:
    """A running request: its prompt and new tokens, and its KV cache."""

    cached: CachedSequence
    tokens: list[int]
    sampler: Sampler
    limit: int  # the most tokens that it may come to
    scores: list[Score] = field(default_factory=list)  # of its newest tokens, if those are wanted

    def draw(self, path: list[int]) -> Draw:
        """How to sample the token that follows its own and then a drafted `path`."""
        return self.sampler.draw(self.tokens, path)

    def take(self, choice: Choice) -> int:
        """A choice's token. Its score is kept."""
        token, score = choice
        if score:
            self.scores.append(score)
        return token


class Decoder:
    def __init__(self, pipeline: Pipeline, drafter: Drafter | None = None) -> None:
        self.pipeline, self.drafter = pipeline, drafter
        self.backlog = Backlog()
        self._step_s = 0.0  # of the last step
        self._controller = DraftController(pipeline.most_rows(), pipeline.reach)
        sampling_card(pipeline.head_backend, pipeline.vocabulary)  # checked now, or it would count as a pass's time

    def advance(self, states: Sequence[RequestState], progress: Progress = silent) -> None:
        """Add at least one token to each request."""
        if self._step_s:
            with self.pipeline.guarded():
                self.backlog.take_turn(self._step_s)
        start = time.perf_counter()
        self._advance(states, progress)
        for state in states:
            state.tokens += state.sampler.forced(state.tokens)[: state.limit - len(state.tokens)]
        self._step_s = time.perf_counter() - start

    def _advance(self, states: Sequence[RequestState], progress: Progress) -> None:
        while True:
            try:
                if len(states) == 1:
                    return self._advance_one(states[0], progress)
                return self._advance_all(states, progress)
            except StateLostError:
                for state in states:
                    state.cached.free()
                    state.scores.clear()

    def _advance_all(self, states: Sequence[RequestState], progress: Progress) -> None:
        tokens: list[int] = []
        batch, wanted = ForwardBatch(), []
        for state in states:
            fresh, own = state.cached.catch_up(state.tokens)
            tokens += fresh
            batch += own
            wanted.append(len(tokens) - 1)
        logits = self.pipeline.forward(tokens, batch, wanted, progress)
        choice = choose(self.pipeline.head_backend, logits, [state.draw([]) for state in states])
        for row, state in enumerate(states):
            state.cached.holds(state.tokens)
            state.tokens.append(state.take(choice(row)))

    def _advance_one(self, state: RequestState, progress: Progress) -> None:
        pipeline, cached, length = self.pipeline, state.cached, len(state.tokens)
        fresh, batch = cached.catch_up(state.tokens)
        tree = self._draft(state) if len(fresh) == 1 and length > 1 else Tree()

        start = time.perf_counter()
        slots = {ROOT: length - 1}
        batch += tree.batch(cached.sequence, length, range(len(tree.nodes)), slots)
        tokens = fresh + [node.token for node in tree.nodes]
        logits = pipeline.forward(tokens, batch, range(len(fresh) - 1, len(tokens)), progress)
        choice = choose(pipeline.head_backend, logits, [state.draw(path) for path in tree.paths()])
        path, new = self._accept(state, tree, choice)
        if tree.nodes:
            pipeline.keep(cached.sequence, [*range(length), *(slots[node] for node in path)])
        record = self._controller.record_pass if len(fresh) == 1 else self._controller.record_prompt
        record(len(tokens), time.perf_counter() - start)
        state.tokens += new
        cached.holds(state.tokens[:-1])

    def _draft(self, state: RequestState) -> Tree:
        controller, length = self._controller, len(state.tokens)
        depth = min(state.limit - length - 1, self.pipeline.room_after(length))
        if not self.drafter or not controller.known or depth < 1 or not controller.most_nodes:
            return Tree()
        start = time.perf_counter()
        tree = self.drafter.propose(DraftRequest(state.cached, state.tokens, state.sampler, depth, controller))
        # A first draft may have had to read the prompt, which says nothing about the next ones.
        spent_s = min(time.perf_counter() - start, 2 * controller.seconds(1))
        count, _ = controller.choose([tree.nodes[index].path_prob for index in tree.ranked()], spent_s)
        return tree.best(count)

    def _accept(self, state: RequestState, tree: Tree, choice: Callable[[int], Choice]) -> tuple[list[int], list[int]]:
        """Verify a draft: sample as usual until a token leaves the tree. Return the accepted nodes and new tokens."""
        path: list[int] = []
        new, node, expected = [], ROOT, 0.0
        while True:
            new.append(state.take(choice(node + 1)))
            children = tree.children(node)
            expected += sum(tree.nodes[child].draft_prob for child in children.values())
            if new[-1] not in children:
                self._controller.record_acceptance(expected, len(path))
                return path, new
            node = children[new[-1]]
            path.append(node)

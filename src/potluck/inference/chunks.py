"""Sharing a step's tokens among the prompts that are being read."""

from collections.abc import Sequence


def beside_answers(unread: Sequence[int], budget: int) -> list[int]:
    """How many tokens of each prompt to read, in their order, up to the budget."""
    counts = []
    for count in unread:
        counts.append(min(count, budget))
        budget -= counts[-1]
    return counts


def alone(unread: Sequence[int], pass_tokens: int) -> list[int]:
    """The same, if nobody is decoding. Prompts that fit in a pass do not wait for part of one that does not."""
    if unread and unread[0] > pass_tokens:
        passes = -(-unread[0] // pass_tokens)
        return beside_answers(unread, -(-unread[0] // passes))
    counts = beside_answers(unread, pass_tokens)
    return [count if count == whole else 0 for count, whole in zip(counts, unread, strict=True)]

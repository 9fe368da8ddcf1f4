"""Showing a member's master weights to a volunteer, which makes its updates from them and puts new bases into them."""

from collections import deque
from collections.abc import Collection, Iterator

import torch

from potluck.model.values import regrouped
from potluck.net.membership.messages import Done, Piece
from potluck.net.transport.message import ProtocolError
from potluck.pool.member.session import Session
from potluck.pool.messages import Back, Learn
from potluck.pool.pieces import master_pieces, values_of
from potluck.training.backprop.shard import Shard

_PIECES_AWAY = 2  # at once. Every inbox has room for them, so neither side can block the other


def exchange_masters(session: Session, shard: Shard, changing: bool, only: Collection[str] | None) -> None:
    """Send the weights to the client. If `changing`, put in their place what it sends back."""
    sent = _send(session, shard, only)
    if not changing:
        deque(sent, maxlen=0)
        return
    returned, left = _returned(session, sent), torch.empty(0)
    for _, _, master in shard.masters(changing=True, only=only):
        done = 0
        while done < len(master):
            left = left if len(left) else next(returned)
            taken, left = left[: len(master) - done], left[len(master) - done :]
            master[done : done + len(taken)] = taken
            done += len(taken)
    session.client.send(Done())


def _send(session: Session, shard: Shard, only: Collection[str] | None) -> Iterator[int]:
    """Send one more piece at each `next`, and give its size in bytes."""
    masters = (values for _, _, values in shard.masters(changing=False, only=only))
    for piece in regrouped(masters, master_pieces(shard.parameters.layout.named(only))):
        session.client.send(Piece(), piece.numpy().data)
        yield piece.nbytes


def _returned(session: Session, sent: Iterator[int]) -> Iterator[torch.Tensor]:
    away: deque[int] = deque()
    for size_bytes in sent:
        away.append(size_bytes)
        if len(away) == _PIECES_AWAY:
            yield _receive(session, away.popleft())
    while away:
        yield _receive(session, away.popleft())


def _receive(session: Session, size_bytes: int) -> torch.Tensor:
    envelope = session.inbox.get()
    while isinstance(envelope.message, Learn | Back):  # of a step that was cut short
        envelope = session.inbox.get()
    if envelope.link is not session.client:
        raise ProtocolError("a message came from the wrong side")
    return values_of(envelope, size_bytes)

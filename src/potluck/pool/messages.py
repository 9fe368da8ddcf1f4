"""The messages between a pool's host, members and clients."""

from typing import Annotated, Literal

from pydantic import Field

from potluck.model.forward_batch import ForwardBatch
from potluck.net.membership.messages import Addresses, ReleaseField
from potluck.net.transport.message import Complaint, Count, Hex, Message, Text
from potluck.net.transport.releases import V0_1
from potluck.planner.pool import Offer, ReplicaWork
from potluck.pool.orders import Span
from potluck.training.optim.optimizers import Update
from potluck.training.options import ChosenTokens, Options

_ForEachExpert = Annotated[tuple[float, ...], Field(max_length=1 << 13)]


# With the host


class Offered(Message):
    offer: Offer
    addresses: Addresses


class Report(Message):
    loaded: Span | None = None
    fetched: Span | None = None
    training: bool = False
    done: Annotated[float, Field(ge=0, le=1)] = 0.0  # the share of its present download or loading
    problem: Complaint = ""
    resident_bytes: Count = 0  # of its loaded layers' weights, in RAM or VRAM
    paged_bytes: Count = 0  # the rest, which it reads from its disk


class Claim(Message):
    """A client claims the whole pool for training, or releases it."""

    wanted: bool
    replica: ReplicaWork | None = None  # if it trains as a volunteer. Layers are then split for that, and may move


class Hop(Message):
    peer: Hex
    name: Text
    addresses: Addresses
    key: Hex
    layers: Span
    link_rate: Annotated[float, Field(ge=1)]
    resident_bytes: Count = 0
    paged_bytes: Count = 0


class Route(Message):
    version: Hex  # changes when layers move
    hops: tuple[Hop, ...] = ()  # none until all are loaded
    done: float = 0.0
    training: Literal["no", "yours", "another's"] = "no"
    problem: Text = ""  # one that waiting is unlikely to solve


class Standing(Message):
    name: Text
    layers: tuple[Count, ...]  # that are assigned to it
    loaded: tuple[Count, ...]  # by its record in the DHT
    state: Literal["ready", "loading", "spare", "away"]
    room_bytes: Count
    round_trip_s: float
    offer: Offer | None
    resident_bytes: Count = 0
    paged_bytes: Count = 0


class Status(Message):
    model: Text
    quant: Text | None
    ready: bool
    training: bool
    clients: Count
    joining: Count  # machines that are still measuring themselves
    members: tuple[Standing, ...]
    problem: Text

    def pipeline(self) -> tuple[list[Offer], list[range]]:
        """The offers of those who hold layers, and the layers."""
        held = [(one.offer, one.layers) for one in self.members if one.offer and one.layers]
        return [offer for offer, _ in held], [range(own[0], own[-1] + 1) for _, own in held]


# Setting up a ring


class Lesson(Message):
    """What a member needs in order to train its layers."""

    options: Options
    longest: Annotated[int, Field(ge=2, le=1 << 20)]
    step_tokens: Annotated[int, Field(ge=1, lt=1 << 40)]
    untied: tuple[str, ...]
    layout: Hex
    step: Count  # the number that are done
    mark: Hex | None  # the ID of the last save
    tokens: ChosenTokens = ChosenTokens()
    replica: bool = False  # whether the state is a volunteer's: never saved, and with weights that the client writes


class Open(Message):
    key: Hex
    layers: Span
    training: bool


class Opened(Message):
    token: Hex  # with which the member before this one attaches
    tokens: Annotated[int, Field(ge=1)]  # the most in one message
    release: ReleaseField = V0_1  # the member's


class Factors(Message):
    """One module's part of a client's adapter. Pieces follow with A, then with B, and for DoRA with the magnitudes."""

    module: Annotated[str, Field(max_length=500)]
    rank: Annotated[int, Field(ge=1, le=1 << 16)]
    scale: float
    dora: bool = False


class Prepared(Message):
    """The reply to Lesson. Pieces must follow with the state of every layer but those `held`."""

    micro_tokens: Annotated[int, Field(ge=1)]
    sweep_tokens: Annotated[int, Field(ge=1)]
    held: Span | None


class Onward(Message):
    """Where to pass results. Without a peer, that is the client."""

    peer: Hex | None = None
    addresses: Addresses = ()
    token: Hex | None = None


class Attach(Message):
    token: Hex


class Linked(Message):
    direct: bool
    needs_loss_scaling: bool = False


# Round the ring, in generating


class Forward(Message):
    step: ForwardBatch


class Keep(Message):
    sequence: Count
    count: Count  # of the first slots
    slots: tuple[Count, ...]  # after those


class CanKeep(Message):
    sequence: Count
    length: Count
    can: bool = True


class Fork(Message):
    source: Count
    target: Count


class Free(Message):
    sequence: Count


# Round the ring, in training. Numbers that overflow are not sent: `finite` says so.


class Begin(Message):
    turn: Count  # numbers the attempts at a step: messages of an earlier one are dropped
    tokens: Annotated[int, Field(ge=1, lt=1 << 40)]
    batches: Annotated[int, Field(ge=1, lt=1 << 40)]


class Learn(Message):
    turn: Count
    number: Count
    step: ForwardBatch
    noise: Count | None  # the seed for dropout
    returns: bool  # whether its gradient will come back
    finite: bool = True


class Routing(Message):
    """The tally of the routers' choices, for the balancing loss, of the members so far."""

    turn: Count
    choices: _ForEachExpert = ()
    probabilities: _ForEachExpert = ()
    rows: Count = 0


class Back(Message):
    turn: Count
    number: Count
    finite: bool = True
    slopes: _ForEachExpert = ()  # of the balancing loss


class Norm(Message):
    turn: Count
    squared: Annotated[float, Field(ge=0)] | None  # of the members so far
    leaving: bool = False  # whether one of them waits for the next Commit, to rest


class Apply(Message):
    update: Update


class Discard(Message):
    """Drop the gradients of the present step."""


class Save(Message):
    """A request for a checkpoint. Each member answers with its state, in pieces."""

    mark: Hex


class Commit(Message):
    """The client has stored the last Save, so members may drop the state from before it. Or it has read a replica."""


Numbers = Annotated[tuple[Count, ...], Field(max_length=1 << 16)]  # parameters' places in the whole model's layout


class AskMasters(Message):
    """A request for the master weights of the member that holds `layers`, which sends them to the client in pieces.

    If `changing`, the client sends each piece back with its new values, and the member ends with a Done.
    """

    layers: Span
    changing: bool
    numbers: Numbers | None = None  # of the parameters that are wanted, if not all are


class Freeze(Message):
    """The parameters that get no gradient."""

    numbers: Numbers


class Finish(Message):
    """The run is over, so members may delete their state."""

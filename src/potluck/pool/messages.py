"""All that hosts, members and clients say to each other."""

from pathlib import PurePosixPath
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field

from potluck.errors import PotluckError, UsageError
from potluck.model.step import Step
from potluck.net.address import MOST_ADDRESSES, Address
from potluck.net.message import Count, Hex, LinkError, Message, ProtocolError, Text
from potluck.optim.rules import Update
from potluck.planner.pool import Offer
from potluck.training.options import Options
from potluck.units import MIB

SETTINGS_KINDS, WEIGHTS_KINDS = (".json", ".jinja", ".txt", ".model", ".tiktoken"), (".safetensors", ".gguf")
_FILE_KINDS = (*SETTINGS_KINDS, *WEIGHTS_KINDS)  # none of them is code
CHUNK_BYTES, CHUNKS_AT_ONCE = 4 * MIB, 16
_Kind = TypeVar("_Kind", bound=Message)


def _inside_a_folder(name: str) -> str:
    path = PurePosixPath(name)
    plain = name.isprintable() and "\\" not in name and str(path) == name
    if not plain or path.is_absolute() or any(part[0] == "." for part in path.parts) or path.suffix not in _FILE_KINDS:
        raise ValueError("not the name of a model's file")
    return name


def _ascending(span: tuple[int, int]) -> tuple[int, int]:
    if not span[0] < span[1] <= 4096:
        raise ValueError("not a range of layers")
    return span


Span = Annotated[tuple[Count, Count], AfterValidator(_ascending)]  # the first layer, and the one after the last
Addresses = Annotated[
    tuple[Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))], ...], Field(max_length=MOST_ADDRESSES)
]


class Done(Message):
    pass


class Refusal(Message):
    """The last message on a stream. After a passing one, trying again may work. A mistake is the caller's."""

    reason: Text
    kind: Literal["passing", "mistake", "failure"] = "passing"

    def error(self) -> PotluckError:
        return {"passing": LinkError, "mistake": UsageError, "failure": PotluckError}[self.kind](self.reason)


def expect(message: Message, kind: type[_Kind]) -> _Kind:
    if isinstance(message, kind):
        return message
    raise message.error() if isinstance(message, Refusal) else ProtocolError("it sent a message out of turn")


# With the host


class File(Message):
    name: Annotated[str, Field(max_length=200), AfterValidator(_inside_a_folder)]
    size_bytes: Annotated[int, Field(ge=0, le=1 << 41)]


class Description(Message):
    """A pool's model."""

    name: Text
    revision: Hex | None  # if `name` is on the hub
    files: tuple[File, ...]
    chunk_bytes: Annotated[int, Field(ge=4096, le=CHUNK_BYTES)]
    edition: Hex  # changes whenever the files may have
    config: Hex
    fingerprint: Hex
    quant: Literal["int8", "int4"] | None

    def check_quant(self, wanted: str | None) -> None:
        if wanted and wanted != self.quant:
            raise UsageError(
                f"this pool's weights are {self.quant or 'not quantised'}, which is the host's choice. "
                f"Leave out --quant, or start the host with --quant {wanted}."
            )


class Hello(Message):
    purpose: Literal["join", "use", "status", "files", "relay", "brief", "task", "deliver", "blob"]
    secret: Hex
    name: Text = ""  # that a member would like
    target: Hex | None = None  # of a relay
    edition: Hex | None = None  # of the files that are wanted


class Welcome(Message):
    description: Description
    time: float  # by the host's clock
    name: Text = ""  # that a member has
    record_key: Hex | None = None


class Echo(Message):
    """Answered by Done, to measure the link."""


class AskHashes(Message):
    file: Count  # its place in the description: no path is ever sent to the host
    chunks: Annotated[tuple[Count, ...], Field(max_length=CHUNKS_AT_ONCE)]


class Hashes(Message):
    digests: tuple[Hex, ...]


class AskChunk(Message):
    file: Count
    chunk: Count


class Piece(Message):
    """Its payload is the next part of what both sides expect."""


class Offered(Message):
    offer: Offer
    addresses: Addresses


class Orders(Message):
    key: Hex  # that clients must show
    load: Span | None = None
    fetch: Span | None = None  # for a later `load`
    training: bool = False


class Report(Message):
    loaded: Span | None = None
    fetched: Span | None = None
    training: bool = False
    done: Annotated[float, Field(ge=0, le=1)] = 0.0  # the share of its present download or loading
    problem: Text = ""


class Leave(Message):
    pass


class Claim(Message):
    """A client wants the whole pool, to train, or gives it back."""

    wanted: bool


class Hop(Message):
    peer: Hex
    name: Text
    addresses: Addresses
    key: Hex
    layers: Span
    link_rate: Annotated[float, Field(ge=1)]


class Route(Message):
    version: Hex  # changes when layers move
    hops: tuple[Hop, ...] = ()  # none until all are loaded
    done: float = 0.0
    training: Literal["no", "yours", "another's"] = "no"
    problem: Text = ""  # that waiting is unlikely to mend


class Standing(Message):
    name: Text
    layers: tuple[Count, ...]  # that are assigned to it
    loaded: tuple[Count, ...]  # by its record in the DHT
    state: Literal["ready", "loading", "spare", "away"]
    room_bytes: Count
    round_trip_s: float
    offer: Offer | None


class Status(Message):
    model: Text
    quant: Text | None
    ready: bool
    training: bool
    clients: Count
    joining: Count  # machines that are still measuring themselves
    members: tuple[Standing, ...]
    problem: Text

    def chain(self) -> tuple[list[Offer], list[range]]:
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
    mark: Hex | None


class Open(Message):
    key: Hex
    layers: Span
    training: bool


class Opened(Message):
    token: Hex  # with which the member before this one attaches
    tokens: Annotated[int, Field(ge=1)]  # the most in one message


class Factors(Message):
    """One module's part of a client's adapter. Pieces follow with A, and then with B."""

    module: Annotated[str, Field(max_length=500)]
    rank: Annotated[int, Field(ge=1, le=1 << 16)]
    scale: float


class Prepared(Message):
    """The answer to a lesson. Pieces must follow with the state of every layer but those `held`."""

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
    step: Step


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
    turn: Count  # messages of an earlier one are dropped
    tokens: Annotated[int, Field(ge=1, lt=1 << 40)]
    batches: Annotated[int, Field(ge=1, lt=1 << 40)]


class Learn(Message):
    turn: Count
    number: Count
    step: Step
    noise: Count | None
    returns: bool  # whether its gradient will come back
    finite: bool = True


class Back(Message):
    turn: Count
    number: Count
    finite: bool = True


class Norm(Message):
    turn: Count
    squared: Annotated[float, Field(ge=0)] | None  # of the members so far


class Apply(Message):
    update: Update


class Discard(Message):
    pass


class Save(Message):
    """Each member answers with its state, in pieces."""

    mark: Hex


class Commit(Message):
    pass


class Finish(Message):
    pass

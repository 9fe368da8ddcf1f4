"""The wire messages between a DiLoCo host and its volunteers, beside those in `net.membership`."""

from typing import Annotated, Literal

from pydantic import Field

from potluck.net.membership.messages import Addresses
from potluck.net.transport.message import Count, Hex, Message, Text
from potluck.training.options import ChosenTokens, Options
from potluck.volunteer.pacing import MOST_FRAGMENTS
from potluck.volunteer.slices import Slice

Positive = Annotated[int, Field(ge=1, lt=1 << 48)]
KEPT_GENERATIONS, LISTED_NAMES = 17, 64  # for each fragment


class Brief(Message):
    """The run's settings, and the disk and traffic that it asks of a volunteer."""

    options: Options
    longest: Annotated[int, Field(ge=2, le=1 << 20)]
    batch_size: Positive
    step_tokens: Positive
    lr: Annotated[float, Field(gt=0)]
    warmup_steps: Count
    steps: Positive
    untied: tuple[str, ...]
    layout: Hex
    download_bytes: Count  # before its first step
    disk_bytes: Count
    daily_up_bytes: Count
    daily_down_bytes: Count
    tokens: ChosenTokens = ChosenTokens()
    units: tuple[Positive, ...] = ()  # the values in each of the model's units, if the host deals slices
    both_factors: bool = False  # whether LoRA's A is trained too
    fragments: Annotated[int, Field(ge=1, le=MOST_FRAGMENTS)] = 1


class Seeding(Message):
    """A volunteer's notice that it serves files to other volunteers."""

    addresses: Addresses = ()  # with which it serves pieces. Without them, it is found in the DHT and serves files
    members: Count = 0  # the updates that it has room for, as a group's merger


class News(Message):
    version: Count  # the rounds that have closed
    called: Count  # the rounds for which no more steps are wanted
    rounds: Count
    direct: bool  # whether this volunteer takes merged updates from the host
    ended: bool
    tokens: Count  # of its own, that have been accepted


class Blob(Message):
    name: Hex
    size_bytes: Positive


class Generation(Message):
    version: Count
    base: Blob
    merged: Blob | None  # the update from the previous base to this one, or None if the two are the same


class Have(Message):
    names: Annotated[tuple[Hex, ...], Field(max_length=LISTED_NAMES * MOST_FRAGMENTS)]


class Source(Message):
    """A reachable volunteer."""

    peer: Hex
    addresses: Addresses


class Way(Message):
    """The answer to Have: the generations up to the latest, from a base that the volunteer has or can download."""

    generations: Annotated[tuple[Generation, ...], Field(min_length=1, max_length=KEPT_GENERATIONS * MOST_FRAGMENTS)]
    parents: tuple[Source, ...] = ()  # that pass the newest merged updates to this volunteer, if the host does not
    seeders: tuple[Source, ...] = ()  # that may have any older file


class AskBlob(Message):
    """A request for a file. The answer is Parts with its digests, then Parts with its bytes from `offset`."""

    name: Hex
    offset: Count
    version: Count  # that it belongs to
    end: Count = 0  # of a piece; or 0 for the rest of the file
    patient: bool = True  # whether to wait for a file that is yet to come


class NotYet(Message):
    """A seeder's answer to a request for a piece that it is too busy to send, or is waiting for itself."""


class Part(Message):
    deflated: bool = False


class AskTask(Message):
    holding: Annotated[tuple[Hex, ...], Field(max_length=4)]  # the tasks whose updates are on their way
    step_s: Annotated[float, Field(ge=0, le=1e6)]
    share: Annotated[float, Field(ge=1e-6, le=1)] = 1.0  # of the model, that it can train


class Assignment(Message):
    """A task. Parts follow with its two token files."""

    id: Hex
    round: Count
    first: Count
    steps: Positive  # of the round
    stride: Positive
    ahead: Count
    examples: Positive
    tokens: Positive
    slice: Slice | None = None  # only for a volunteer that has asked for a share
    volunteers: Positive = 1  # that are present, which `inner_rules` go by. With 1 it steps as 0.1.0 did
    fragment: Count | None = None  # that its update is to have. None is all that it trains


class Delivery(Message):
    """The offer of an update. After a Done, Parts follow with it. Another Done says that the host has it."""

    task: Hex
    steps: Positive
    version: Count
    loss: Annotated[float, Field(ge=0, le=1e4)]
    size_bytes: Positive
    groups: bool = False  # whether it can go through a group, by the messages of `groups.messages`
    whole: bool = False  # whether it has all that it trains in place of its fragment, as its sender is leaving


class Contribution(Message):
    name: Text
    tokens: Count
    updates: Count
    refused: Count
    state: Literal["training", "starting", "away", "dropped"]
    slice: Text = ""  # that it trains, in words, unless that is the whole model


class Ledger(Message):
    model: Text
    ready: bool  # whether rounds have begun
    round: Count
    rounds: Count
    held_out_loss: float | None
    members: tuple[Contribution, ...]

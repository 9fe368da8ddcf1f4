"""What `plan` has found. Its fields are the keys of the JSON."""

from dataclasses import dataclass, field

from potluck.planner.cost import Link


@dataclass(frozen=True)
class Choice:
    name: str
    options: dict[str, str]  # that select it; an empty value is a flag
    fits: bool  # in memory, paged if need be
    min_ram_bytes: int
    tokens_per_s: float  # if it does not fit: in the smallest budget
    limited_by: Link
    places: dict[str, int]  # bytes of weights and training state, in "vram", "ram", "disk" and "pool"
    download_bytes: int
    disk_bytes: int  # needed, downloads included
    written_bytes: int  # once when running, and over the whole run when training
    machines: int = 1
    prompt_tokens_per_s: float | None = None
    seconds: float | None = None  # of the whole training run


@dataclass(frozen=True)
class Answer:
    model: str
    is_real: bool  # or only a size
    parameters: int
    weights_bytes: int
    hardware: str
    context: int
    asked: Choice  # what the command would do with these options
    advised: Choice
    choices: list[Choice]
    notes: list[str] = field(default_factory=list)
    tokens: int | None = None  # of training

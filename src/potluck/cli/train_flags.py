"""The flags of `potluck train`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from potluck.cli import options
from potluck.cli.groups import panel
from potluck.data.columns import parse_columns
from potluck.errors import UsageError
from potluck.training.options import Options, flag
from potluck.volunteer.host.options import HostOptions

if TYPE_CHECKING:
    from potluck.net.membership.hosting import Volunteers

_what, _data, _steps, _diloco = map(panel, ("What is trained", "The data", "The steps", "With volunteers"))


class TrainFlags:
    method: Annotated[Literal["lora", "full"] | None, _what(None, "An adapter, or every weight. Default: lora.")] = None
    objective: Annotated[Literal["sft", "dpo"], _what(None, "Imitate answers, or prefer chosen to rejected.")] = "sft"
    beta: Annotated[float | None, _what("X", "How close DPO keeps to the model as it was. Default: 0.1.")] = None
    from_scratch: Annotated[bool, _what(None, "Use MODEL's config with fresh weights.", "--from-scratch")] = False
    layers: Annotated[str | None, _what("A:B", "Train only layers A to B - 1, in full. The first is 0.")] = None
    rank: Annotated[int | None, _what("N", "The adapter's rank. Default: 8.")] = None
    alpha: Annotated[float | None, _what("X", "Its alpha. Default: twice the rank.", "--alpha", "--lora-alpha")] = None
    target_modules: Annotated[list[str] | None, _what("A,B", "Such as q_proj,v_proj. Default: all, and experts.")] = (
        None
    )
    lora_dropout: Annotated[float | None, _what("P", "Dropout before the adapter. Default: none.")] = None
    dora: Annotated[bool, _what(None, "DoRA: also train the length of each output's weights.", "--dora")] = False
    add_tokens: Annotated[list[str] | None, _what("A,B", "New tokens to add and train, such as '<mood>'.")] = None
    train_tokens: Annotated[list[str] | None, _what("A,B", "Tokens whose rows to train, such as '<|im_end|>'.")] = None
    quant: options.Quant = None
    dtype: options.Dtype = "float32"
    columns: options.Columns = ""
    seq_len: Annotated[int | None, _data("N", "Most tokens in an example. Default: 512, or 1024 in a chat.")] = None
    holdout: Annotated[float | None, _data("SHARE", "Examples kept aside to measure. Default: up to 0.05.")] = None
    eval_every: Annotated[int | None, _data("N", "Steps between held-out losses. Default: up to ten in a run.")] = None
    no_shuffle: Annotated[bool, _data(None, "Take the examples in their order.", "--no-shuffle")] = False
    steps: Annotated[int | None, _steps("N", "The run's length. Default: an epoch, or more of little data.")] = None
    epochs: Annotated[float | None, _steps("N", "Or its length in passes over the data.")] = None
    tokens: Annotated[int | None, _steps("N", "Or in tokens.")] = None
    batch_size: Annotated[int | None, _steps("N", "Examples in a step; any fits. Default: 8, or more for full.")] = None
    lr: Annotated[float | None, _steps("X", "The peak learning rate. Default: by method and model.")] = None
    lr_scheduler: Annotated[Literal["cosine", "linear", "constant"], _steps(None, "How the rate falls.")] = "cosine"
    warmup_steps: Annotated[int | None, _steps("N", "Steps in which it rises. Default: a twentieth.")] = None
    optimizer: Annotated[
        Literal["adamw", "adamw8bit", "muon"] | None,
        _steps(None, "adamw8bit needs under half the disk. Default: adamw, or muon for volunteers from scratch."),
    ] = None
    precision: Annotated[
        Literal["float32", "bf16"] | None, _steps(None, "Of matmuls. Default: float32 on a CPU, 16 bits on a card.")
    ] = None
    weight_decay: Annotated[float, _steps("X", "For matrices.")] = 0.0
    clip: Annotated[float, _steps("X", "The largest gradient norm; 0 is any.")] = 1.0
    router_aux_loss_coef: Annotated[
        float | None, _steps("X", "The weight of a mixture's balancing loss. Default: its config's.")
    ] = None
    seed: Annotated[int, _steps("N", "For the order, new weights and dropout.")] = 0
    save_every: Annotated[int | None, _steps("N", "Steps between saves. Default: as often as is cheap.")] = None
    recompute: Annotated[bool, _steps(None, "Spare the disk: compute activations again.", "--recompute")] = False


def train_options(
    target_modules: list[str] | None, columns: str, no_shuffle: bool, optimizer: str | None, **others: Any
) -> Options:
    for name in ("add_tokens", "train_tokens"):
        others[name] = ",".join(others[name]) if others[name] else None
    return Options(
        target_modules=",".join(target_modules) if target_modules else None,
        columns=parse_columns(columns),
        shuffle=not no_shuffle,
        optimizer=optimizer or "adamw",
        **others,
    )


@dataclass(frozen=True)
class VolunteerFlags:
    volunteers: Annotated[bool, _diloco(None, "Print an invite, and let those who join train.", "--volunteers")] = False
    listen: Annotated[str | None, _diloco("HOST:PORT", "Default: 0.0.0.0:7685. Port 0 picks a free one.")] = None
    announce: Annotated[str | None, _diloco("HOST:PORT", "The name that others dial, behind a router.")] = None
    wait_for: Annotated[int | None, _diloco("N", "Volunteers to begin with. Default: 1.")] = None
    sync_every: Annotated[int | None, _diloco("H", "Steps in a DiLoCo round. Default: by link and crowd.")] = None
    max_up: Annotated[str | None, _diloco("RATE", "The most to upload, such as 50Mbit/s.")] = None
    group_size: Annotated[int | None, _diloco("N", "Updates that one volunteer merges; 1 for none.")] = None
    fragments: Annotated[int | None, _diloco("N", "Send 1/N of the model a round. Default: by its size.")] = None

    def parse(self, others: Mapping[str, Any]) -> "Volunteers | None":
        """The checked settings, or None without --volunteers. Some of the `others` flags cannot go with it."""
        own = {name: value for name, value in asdict(self).items() if name != "volunteers"}
        if self.volunteers:
            return HostOptions(**own).parse(others, partial(print, flush=True))
        if given := [name for name, value in own.items() if value is not None and value is not False]:
            raise UsageError(f"{flag(given[0])} is for a run with --volunteers.")
        return None

"""A token's hidden state as one row, which is all that stages, the wire and training pass on.

A row holds each residual stream, and then the token's own input for each layer, if the family has those.
"""

from dataclasses import dataclass
from typing import Any

import torch

_STREAM_SETTINGS = ("hc_mult", "hc_count", "altup_num_inputs")


@dataclass(frozen=True)
class RowLayout:
    streams_width: int
    input_width: int = 0  # of one layer's input
    layers: int = 0

    @classmethod
    def of(cls, config: Any) -> "RowLayout":
        streams = max(getattr(config, name, None) or 1 for name in _STREAM_SETTINGS)
        input_width = getattr(config, "hidden_size_per_layer_input", None) or 0
        return cls(streams * config.hidden_size, input_width, config.num_hidden_layers)

    @property
    def width(self) -> int:
        return self.streams_width + self.input_width * self.layers

    def streams(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, : self.streams_width].contiguous() if self.input_width else rows

    def layer_input(self, rows: torch.Tensor, layer: int) -> torch.Tensor:
        return rows.narrow(1, self.streams_width + layer * self.input_width, self.input_width)

    def with_streams(self, rows: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
        return torch.cat([streams, rows[:, self.streams_width :]], dim=1) if self.input_width else streams


@dataclass(frozen=True)
class StockShape:
    """How a family's layers take their streams: (1, tokens, width), with any axis for streams before or after."""

    token_axis: int = 1
    others: tuple[int, ...] = (1, -1)  # the sizes of the other axes

    @classmethod
    def of(cls, hidden: torch.Tensor, tokens: int) -> "StockShape | None":
        shape = tuple(hidden.shape)
        for axis in (1, 2):
            if shape[axis - 1 : axis + 1] == (1, tokens) and axis < len(shape) - 1:
                return cls(axis, shape[:axis] + shape[axis + 1 :])
        return None

    def to_stock(self, streams: torch.Tensor) -> torch.Tensor:
        if len(self.others) == 2:
            return streams[None]
        return streams.unflatten(1, self.others).movedim(0, self.token_axis).contiguous()

    def from_stock(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden[0] if len(self.others) == 2 else hidden.movedim(self.token_axis, 0).flatten(1)

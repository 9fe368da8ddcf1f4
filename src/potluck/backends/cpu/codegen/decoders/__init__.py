"""A decoder for each block format. All the kernels read weights through them."""

from potluck.backends.cpu.codegen.decoders import grids, long, packed, short
from potluck.backends.cpu.codegen.decoders.base import Decoder
from potluck.backends.cpu.codegen.vectors import Vectors
from potluck.formats import Format

_DECODERS = short.DECODERS | long.DECODERS | grids.DECODERS | packed.DECODERS


def decoder_for(v: Vectors, format: Format) -> Decoder:
    return _DECODERS[format](v)

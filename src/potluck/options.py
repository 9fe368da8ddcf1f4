"""What the user lets potluck use, checked without importing torch."""

from dataclasses import dataclass

from potluck.errors import UsageError
from potluck.formats import QUANT_FORMATS
from potluck.units import parse_size

Size = str | int  # an integer is a number of bytes
_MAX_THREADS = 256


@dataclass(frozen=True)
class Resources:
    ram_bytes: int | None = None  # None is whatever is available
    vram_bytes: tuple[int, ...] = ()  # none, one for all cards, or one for each
    device: str = "auto"
    threads: int | None = None
    own_process: bool = False  # whether all that this process has ever held counts, as it does for a command

    @classmethod
    def parse(
        cls,
        ram: Size | None,
        vram: Size | list[Size] | None,
        device: str,
        threads: int | None,
        own_process: bool = False,
    ) -> "Resources":
        if threads is not None and not 1 <= threads <= _MAX_THREADS:
            raise UsageError(f"--threads must be between 1 and {_MAX_THREADS}, not {threads}.")
        cards = vram.split(",") if isinstance(vram, str) else [vram] if isinstance(vram, int) else vram or []
        ram_bytes = None if ram is None else _bytes("--ram", ram)
        return cls(ram_bytes, tuple(_bytes("--vram", size) for size in cards), device, threads, own_process)


def check_quant(quant: str | None) -> None:
    if quant is not None and quant not in QUANT_FORMATS:
        raise UsageError(f"--quant must be int8 or int4, not {quant!r}.")


def _bytes(option: str, size: Size) -> int:
    try:
        return size if isinstance(size, int) else parse_size(str(size))
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None

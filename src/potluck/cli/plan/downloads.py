"""What is worth knowing before a large download."""

from potluck.inference.loader import Loader
from potluck.model.files import ModelFiles
from potluck.planner.decide import Workload, decide
from potluck.planner.forecast import USUAL_CONTEXT, forecast
from potluck.units import format_roughly

LARGE_BYTES = 10**9
_GGUF_BITS = {"int8": 8.5, "int4": 4.9}  # for each parameter, in Q8_0 and in Q4_K_M


def gguf_advice(files: ModelFiles, download_bytes: int, quant: str | None, pages: bool) -> list[str]:
    if download_bytes < LARGE_BYTES or not (quant or pages) or files.is_rounded:
        return []
    size = format_roughly(files.meta.parameters * _GGUF_BITS[quant or "int4"] / 8)
    gain = "with no copy to make" if quant else "and faster, with answers that differ a little"
    return [
        f"A ready-made {'8' if quant == 'int8' else '4'}-bit GGUF would be a download of about {size}, {gain}. "
        f"Give one as MODEL, like owner/model-GGUF:{'Q8_0' if quant == 'int8' else 'Q4_K_M'}."
    ]


def before_download(loader: Loader) -> list[str]:
    files = loader.files
    if not files.layers or (download_bytes := files.download_bytes()) < LARGE_BYTES:
        return []
    info = files.info(loader.spec.quant)
    found = forecast(info, decide(info, loader.machine.hardware(info), Workload()), USUAL_CONTEXT)
    speed = f"about {1 / found.token.seconds:.2g} tokens/s before drafts, limited by {found.token.limited_by}"
    return [
        f"The download is {format_roughly(download_bytes)}. Expect {speed}. `potluck plan` compares the choices.",
        *gguf_advice(files, download_bytes, loader.spec.quant, bool(found.places.get("disk"))),
    ]

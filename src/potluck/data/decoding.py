"""From bytes to characters: UTF-8, UTF-16, marked UTF-32 or Windows-1252.

Bytes that do not belong become a lone surrogate, so that one bad row can be told from a bad file.
"""

import codecs
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from potluck.data.unpacking import CHUNK_BYTES, peek

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_KEEP_FOR_CHECK = "potluck.keep"
codecs.register_error(_KEEP_FOR_CHECK, lambda error: ("\udcff", error.end))
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1a\udcff]")
# Windows-1252 forms some UTF-8 by chance, as at the end of „groß“, but hardly ever these.
_SURELY_UTF8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|(?:\xe2|\xf0\x9f)[\x80-\xbf]{2}|(?:[\xc4-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{6}")  # as in the code pages for Russian, Greek or Chinese
_UNDEFINED = b"\x81"  # in Windows-1252
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\0-\x7f]\w{0,20}")


def decode(chunks: Iterator[bytes], source: str, warn: Callable[[str], None] | None) -> Iterator[str]:
    """Windows-1252 can only be assumed, so it is read only if there is a way to `warn`."""
    start, chunks = peek(chunks)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), None) or _unmarked_utf16(start)
    if encoding or not warn:
        yield from _decoded(chunks, encoding or "utf-8")
        return
    for sample in chunks:
        if not sample.isascii():
            break
        yield sample.decode()  # the same in both, so the choice can wait
    else:
        return
    ended = False
    while not ended and not sample.endswith(b"\n") and len(sample) < 2 * CHUNK_BYTES:
        more = next(chunks, b"")
        sample, ended = sample + more, not more
    chunks = itertools.chain([sample], chunks)
    if word := _in_windows_1252(sample, ended):
        warn(
            f"{source} is not UTF-8, so it is assumed to be Windows-1252, which gives {word!r}. "
            "If that is wrong, save it as UTF-8."
        )
        yield from _decoded((_SURELY_UTF8.sub(_UNDEFINED, chunk) for chunk in chunks), "cp1252")
    else:
        yield from _decoded(chunks, "utf-8")


def _decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    return codecs.iterdecode(chunks, encoding, _KEEP_FOR_CHECK)


def _start_in(data: bytes, encoding: str, ended: bool = False) -> str:
    return codecs.getincrementaldecoder(encoding)(_KEEP_FOR_CHECK).decode(data, ended)


def _unmarked_utf16(start: bytes) -> str | None:
    """Its spaces, line ends and Latin letters have zero bytes. Text with a stray zero must not pass for it."""
    if b"\0" not in start:
        return None
    narrow = _start_in(start.replace(b"\0", b""), "utf-8")
    otherwise_text = 10 * len(_NOT_TEXT.findall(narrow)) <= len(narrow)
    fitting = []
    for encoding in ("utf-16-le", "utf-16-be"):
        text = _start_in(start, encoding)
        gaps, latin = text.count("\n") + text.count(" "), len(text.encode("ascii", "ignore"))
        if not _NOT_TEXT.search(text) and (2 * latin > len(text) or (gaps and not otherwise_text)):
            fitting.append((gaps, latin, encoding))
    return max(fitting)[2] if fitting else None


def _in_windows_1252(sample: bytes, ended: bool) -> str | None:
    """The first word that depends on the choice, if the sample is likely to be Windows-1252."""
    if "\udcff" not in _start_in(sample, "utf-8", ended) or _SURELY_UTF8.search(sample) or _OTHER_SCRIPT.search(sample):
        return None
    text = _start_in(sample, "cp1252")
    word = _ACCENTED_WORD.search(text)
    return word[0] if word and not _NOT_TEXT.search(text) else None

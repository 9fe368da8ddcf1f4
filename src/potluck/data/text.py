"""Reading text that users saved."""

import codecs

from potluck.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, source: str, first_line: int = 1) -> str:
    """Text as any editor saves it: UTF-8, or marked UTF-16 or UTF-32, with any line endings. Final ones are dropped."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + first_line
        raise UsageError(f"{source} is not UTF-8 text (see line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(
            f"{source} holds zero bytes, so it is not text, or is UTF-16 without a mark. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")

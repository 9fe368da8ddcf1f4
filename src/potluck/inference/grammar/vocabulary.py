"""A model's tokens as llguidance needs them: the bytes of each, and a way to tokenise text that a grammar forces.

llguidance could load tokenizer.json itself, but would then hold a second tokenizer, which is several times as large.
"""

import re
import weakref
from collections.abc import Callable
from types import SimpleNamespace

import llguidance

from potluck.data.prompts import Prompter
from potluck.errors import UnsupportedError

_SPECIAL = b"\xff"  # starts a token that stands for no text. UTF-8 never has this byte
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_PROBE = '{"a b": [1, "c"]}'
# Tokens that a mask takes as one group inside a string. Each group costs 55 bytes for each token of the vocabulary.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}', r'[^"\\\x00-\x1F\x7F]+']
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """It has an entry for each row of the head. One that the tokenizer lacks is empty, and no grammar allows it.

    End tokens differ between requests, so llguidance's own is one more entry, after the head's last.
    """

    def __init__(self, prompter: Prompter) -> None:
        self._tokenizer, self.size = prompter.tokenizer, prompter.vocabulary
        special = [token for token in prompter.marks if token < self.size]
        self.special = {self._tokenizer.convert_ids_to_tokens(token): token for token in special}

        tokens = [*self._spellings(prompter), _SPECIAL + b"<[end]>"]
        for name, token in self.special.items():
            tokens[token] = _SPECIAL + name.encode()
        self.digits = [token for token, spelling in enumerate(tokens) if spelling[:1].isdigit()]  # or start with one
        self.letters = [token for token, spelling in enumerate(tokens) if spelling == b"a"]
        # The garbage collector cannot see into llguidance, so a strong reference back would last for ever.
        source = _Source(weakref.proxy(self), tokens, self.size)
        wrapper = llguidance.TokenizerWrapper(source)
        self.tokenizer = llguidance.LLTokenizer(wrapper, slices=_SLICES)
        tokens.clear()
        if self._encode_exactly(_PROBE) is None:
            raise UnsupportedError("this model's tokens do not spell text byte for byte, as structured output needs.")

    def encode(self, text: str) -> list[int]:
        """Tokens that spell exactly `text`: the tokenizer's own, unless it would change the text."""
        tokens = self._encode_exactly(text)
        return self.tokenizer.greedy_tokenize(text) if tokens is None else tokens

    def _encode_exactly(self, text: str) -> list[int] | None:
        for before in ("", "\n"):  # which takes up the space that some tokenizers put before a text
            skipped = len(self._encode(before)) if before else 0
            tokens = self._encode(before + text)[skipped:]
            is_text = all(token < self.size and not self.tokenizer.is_special_token(token) for token in tokens)
            if is_text and self.tokenizer.decode_bytes(tokens) == text.encode():
                return tokens
        return None

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _spellings(self, prompter: Prompter) -> list[bytes]:
        is_byte_level = self._tokenizer.convert_tokens_to_string(["a", "Ġa"]) == "a a"
        spell: Callable[[str], bytes] = _from_byte_level if is_byte_level else _from_sentencepiece
        added, tokens = self._tokenizer.added_tokens_decoder, []
        for token in range(self.size):
            if token in added:
                spelling = prompter.spell(token).encode()
            else:
                spelling = spell(self._tokenizer.convert_ids_to_tokens(token) or "")
            tokens.append(b"" if _SPECIAL in spelling else spelling)
        return tokens


class _Source(SimpleNamespace):
    """What `TokenizerWrapper` takes."""

    def __init__(self, vocabulary: Vocabulary, tokens: list[bytes], end_token: int) -> None:
        super().__init__(vocabulary=vocabulary, tokens=tokens, eos_token_id=end_token, bos_token_id=None)

    def __call__(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:  # tokenizers leaves such a piece as it is
        return piece.encode()


def _from_sentencepiece(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

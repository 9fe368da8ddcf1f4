"""A tokenizer as the fields of a GGUF header."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from potluck.checkpoint.gguf.vocabulary import SPLITS, Kind, splitter

# Any two ways of splitting that we know cut this differently.
PROBE = "I'M sure it's camelCase: 1234567 + 8.9 =\n\n  naïve ज़मीन 日本語x!\n/x\t(a)  🙂\r\n 12 end "
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def fields_of(tokenizer: Tokenizer, size: int, architecture: str) -> dict[str, Any]:
    """The fields for a model with `size` embeddings. NotImplementedError if llama.cpp cannot run the tokenizer."""
    saved = json.loads(tokenizer.to_str())
    model = saved["model"]
    if model["type"] != "BPE":
        raise NotImplementedError(f"a tokenizer of the kind {model['type']}")
    tokens = [tokenizer.id_to_token(index) for index in range(size)]
    added = tokenizer.get_added_tokens_decoder()

    def kind(index: int, token: str | None) -> Kind:
        if token is None or token == model["unk_token"]:
            return Kind.UNUSED if token is None else Kind.UNKNOWN
        if model["byte_fallback"] and _BYTE.fullmatch(token):
            return Kind.BYTE
        if index in added:
            return Kind.CONTROL if added[index].special else Kind.USER_DEFINED
        return Kind.NORMAL

    fields: dict[str, Any] = {
        "tokens": [f"[PAD{index}]" if token is None else token for index, token in enumerate(tokens)],
        "token_type": [int(kind(index, token)) for index, token in enumerate(tokens)],
    }
    merges = [" ".join(pair) for pair in model["merges"]]
    if model["byte_fallback"] and architecture == "gemma4":
        fields |= {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    elif model["byte_fallback"]:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token or "", len(model["merges"]))) for token in tokens]
        spaced = tokenizer.encode("a", add_special_tokens=False).tokens != ["a"]
        fields |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}
    else:
        fields |= {"model": "gpt2", "pre": _split_of(tokenizer, model["ignore_merges"]), "merges": merges}
        if '"NFC"' in json.dumps(saved["normalizer"]):
            fields["normalizer.nfc"] = True
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def _split_of(tokenizer: Tokenizer, ignores_merges: bool) -> str:
    """llama.cpp's name for the pre-tokenizer. It is found by behaviour, as one rule can be written in many ways."""

    def pieces(rule: Any) -> list[str]:
        return [piece for piece, _ in rule.pre_tokenize_str(PROBE)] if rule else []

    if not (names := [name for name in SPLITS if pieces(splitter(name)) == pieces(tokenizer.pre_tokenizer)]):
        raise NotImplementedError("a tokenizer that splits text by a rule that has no name in GGUF")
    return min(names, key=lambda name: SPLITS[name][1] != ignores_merges)

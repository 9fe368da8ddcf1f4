"""A tokenizer from a GGUF header. transformers' own reader ignores how the file says that text is split."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

Fields = Mapping[str, Any]


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES, _LEAD = r"\s*[\r\n]+|\s+(?!\S)|\s+", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(digits: str, ending: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# By llama.cpp's name: the patterns that split a text, and whether a piece that is a token is taken without merging.
SPLITS = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((r"\p{N}", _GPT2), False),
    "llama-bpe": (_words("{1,3}"), True),
    "dbrx": (_words("{1,3}"), False),
    "qwen2": (_words(""), False),
    "qwen35": (_words("", r"\p{L}\p{M}"), False),
    "tekken": (_cased_words("", ""), True),
    "gpt-4o": (_cased_words("{1,3}", f"(?i:{_ENDINGS})?"), True),
}
_SAME = {
    **dict.fromkeys(("phi-2", "mpt", "olmo"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), "smollm"),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "megrez", "stablelm2"), "qwen2"),
    "smaug-bpe": "dbrx",
    "pixtral": "tekken",
    "llama4": "gpt-4o",
}
# The header has room for few end tokens, and llama.cpp knows the rest by name.
END_NAMES = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<|end|>",
    "<|return|>", "<|call|>",
)  # fmt: skip
END_KEYS = ("eos", "eot", "eom")


def splitter(name: str) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name][0]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def special_tokens(fields: Fields) -> tuple[dict[str, str], list[int]]:
    """The tokens that a template may name, and those that end an answer."""
    if "tokenizer.ggml.tokens" not in fields:
        return {}, []
    tokens, ids = fields["tokenizer.ggml.tokens"].values(), _ids(fields)
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    names = set(END_NAMES) - ({"<|end|>"} if "<|return|>" in tokens else set())  # gpt-oss ends a thought with it
    ends = [ids[key] for key in END_KEYS if key in ids] + [index for index, one in enumerate(tokens) if one in names]
    return {role: tokens[ids[key]] for key, role in roles.items() if key in ids}, list(dict.fromkeys(ends))


def tokenizer_of(fields: Fields) -> Tokenizer:
    """The tokenizer. A missing setting raises KeyError, and an unsupported one NotImplementedError."""
    tokens, model = fields["tokenizer.ggml.tokens"].values(), fields["tokenizer.ggml.model"]
    kinds = fields["tokenizer.ggml.token_type"].values()
    for index, token in enumerate(tokens):
        kinds[index] = Kind.CONTROL if token in END_NAMES else kinds[index]
    vocabulary = {token: index for index, token in enumerate(tokens) if kinds[index] != Kind.UNUSED}
    if model == "gpt2":
        tokenizer, adds_bos = _byte_pairs(fields, vocabulary)
    elif model == "llama":
        tokenizer, adds_bos = _sentence_pieces(fields, vocabulary, kinds), True
    else:
        raise NotImplementedError(f"a tokenizer of the kind {model}")
    is_phi3 = "phi3" in str(fields.get("general.name")).lower().replace("-", "").replace(" ", "") and model == "llama"
    added = []
    for token, index in vocabulary.items():
        if kinds[index] in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED):
            rstrip = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's take the space after them
            added.append(AddedToken(token, special=kinds[index] != Kind.USER_DEFINED, normalized=False, rstrip=rstrip))
    tokenizer.add_tokens(added)
    if fields.get("tokenizer.ggml.add_bos_token", adds_bos) and (start := _ids(fields).get("bos")) is not None:
        opening = {"id": "start", "ids": [start], "tokens": [tokens[start]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A $B:1", [opening])
    return tokenizer


def _ids(fields: Fields) -> dict[str, int]:
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if fields.get("tokenizer.ggml.model") == "llama" else {}
    keys = (*END_KEYS, "bos", "unknown", "padding")
    ids = {key: fields.get(f"tokenizer.ggml.{key}_token_id", defaults.get(key, -1)) for key in keys}
    return {key: index for key, index in ids.items() if 0 <= index < fields["tokenizer.ggml.tokens"].count}


def _byte_pairs(fields: Fields, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = str(fields.get("tokenizer.ggml.pre", "default"))
    if (name := _SAME.get(name, name)) not in SPLITS:
        raise NotImplementedError(
            "a tokenizer that does not say how it splits text" if name == "default" else f"the pre-tokenizer {name}"
        )
    merges = fields["tokenizer.ggml.merges"].values() if "tokenizer.ggml.merges" in fields else []
    pairs = [tuple(merge.split(" ", 1)) for merge in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=SPLITS[name][1]))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter(name), decoders.ByteLevel()
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, name in ("llama-bpe", "tekken")


def _sentence_pieces(fields: Fields, vocabulary: dict[str, int], kinds: list[int]) -> Tokenizer:
    """SentencePiece as BPE: any two tokens merge if together they make a third, the highest score first."""
    scores = fields["tokenizer.ggml.scores"].values()
    plain = [token for token, index in vocabulary.items() if kinds[index] == Kind.NORMAL]
    pairs = [
        (token[:cut], token[cut:])
        for token in sorted(plain, key=lambda token: -scores[vocabulary[token]])
        for cut in range(min(len(token), 64) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = next((token for token, index in vocabulary.items() if kinds[index] == Kind.UNKNOWN), None)
    settings = {"unk_token": unknown} if unknown else {}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True, fuse_unk=True, **settings))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer

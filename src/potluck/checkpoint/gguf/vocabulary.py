"""A tokenizer from a GGUF header. transformers' own reader ignores how the file says that text is split."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from potluck.checkpoint.gguf.settings import require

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


def _han_apart() -> tuple[str]:
    upper, lower = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+(?i:{_ENDINGS})?|{_LEAD}{upper}+{lower}*(?i:{_ENDINGS})?"
    return (rf"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


_DEEPSEEK_2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+\z",
    r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
    r"\p{N}+",
)
_DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

# By llama.cpp's name: the patterns that split a text, and whether a piece that is a token is taken without merging.
SPLITS = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((r"\p{N}", _GPT2), False),
    "llama-bpe": (_words("{1,3}"), True),
    "dbrx": (_words("{1,3}"), False),
    "qwen2": (_words(""), False),
    "qwen35": (_words("", r"\p{L}\p{M}"), False),
    "tekken": (_cased_words("", ""), True),
    "gpt-4o": (_cased_words("{1,3}", f"(?i:{_ENDINGS})?"), False),
    "kimi-k2": (_han_apart(), False),
    "deepseek-llm": (_DEEPSEEK_2, False),
    "deepseek-v3": (_DEEPSEEK_3, False),
}
_SAME = {
    **dict.fromkeys(("phi-2", "mpt", "olmo", "granite-docling", "gigachat"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), "smollm"),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "lfm2", "glm4", "glm5"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "megrez", "stablelm2"), "qwen2"),
    **dict.fromkeys(("smaug-bpe", "chatglm-bpe"), "dbrx"),
    "pixtral": "tekken",
    "joyai-llm": "deepseek-v3",  # DeepSeek V4's
    **dict.fromkeys(("llama4", "minimax-m2"), "gpt-4o"),
}
# The header has room for few end tokens, and llama.cpp knows the rest by name.
END_NAMES = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<|end|>",
    "<|return|>", "<|call|>", "<|eot|>", "[EOT]", "[EOS]", "<turn|>", "<|tool_response>", "[e~[",
    "<\uff5cend▁of▁sentence\uff5c>",
)  # fmt: skip
END_KEYS = ("eos", "eot", "eom")
_STARTING = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken", "pixtral")  # add a start token by default
_NOT_FOLLOWED = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "precompiled_charsmap")


def check(fields: Fields) -> None:
    """Raise NotImplementedError for a tokenizer that cannot be made, without the seconds that making it takes."""
    model = fields.get("tokenizer.ggml.model")
    require(model in (None, "none", "gpt2", "llama", "gemma4"), f"a tokenizer of the kind {str(model)[:40]}")
    for key in _NOT_FOLLOWED:
        require(not fields.get(f"tokenizer.ggml.{key}"), f"the key tokenizer.ggml.{key}")
    if model == "gpt2":
        name = str(fields.get("tokenizer.ggml.pre", "default"))
        require(name != "default", "a tokenizer that does not say how it splits text")
        require(_SAME.get(name, name) in SPLITS, f"the pre-tokenizer {name[:40]}")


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
    elif model in ("llama", "gemma4"):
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
    stated = str(fields["tokenizer.ggml.pre"])
    name = _SAME.get(stated, stated)
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(fields), ignore_merges=SPLITS[name][1]))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter(name), decoders.ByteLevel()
    if fields.get("tokenizer.ggml.normalizer.nfc", name.startswith("qwen") or stated == "minimax-m2"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, stated in _STARTING


def _merges(fields: Fields) -> list[tuple[str, str]]:
    merges = fields["tokenizer.ggml.merges"].values() if "tokenizer.ggml.merges" in fields else []
    return [(merge[: merge.index(" ", 1)], merge[merge.index(" ", 1) + 1 :]) for merge in merges]


def _scored_merges(fields: Fields, vocabulary: dict[str, int], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece as BPE: any two tokens merge if together they make a third, the highest score first."""
    scores = fields["tokenizer.ggml.scores"].values()
    plain = [token for token, index in vocabulary.items() if kinds[index] == Kind.NORMAL]
    return [
        (token[:cut], token[cut:])
        for token in sorted(plain, key=lambda token: -scores[vocabulary[token]])
        for cut in range(min(len(token), 64) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _sentence_pieces(fields: Fields, vocabulary: dict[str, int], kinds: list[int]) -> Tokenizer:
    is_scored = fields["tokenizer.ggml.model"] == "llama"  # Gemma 4 lists its merges
    pairs = _scored_merges(fields, vocabulary, kinds) if is_scored else _merges(fields)
    unknown = next((token for token, index in vocabulary.items() if kinds[index] == Kind.UNKNOWN), None)
    settings = {"unk_token": unknown} if unknown else {}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True, fuse_unk=True, **settings))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if fields.get("tokenizer.ggml.add_space_prefix", is_scored):
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer

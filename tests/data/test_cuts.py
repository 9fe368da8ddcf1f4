import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from potluck.data.cuts import cut_text

WORDS = ["to be", " or", " not", " ", "\n", "\n\n", "語。", "123", "<a mark>"]
SPLITTERS = {
    "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "a space put first": pre_tokenizers.Metaspace(prepend_scheme="first"),
    "tokens of several words": pre_tokenizers.Metaspace(split=False),
}


@functools.cache
def tokenize_with(name):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = SPLITTERS[name]
    texts = [first + second for first in WORDS for second in WORDS]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["<a mark>"], show_progress=False))
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("name", SPLITTERS)
@given(st.lists(st.sampled_from(WORDS), min_size=10).map("".join), st.integers(2, 20))
def test_the_pieces_have_the_tokens_of_the_whole(name, text, size):
    tokenize = tokenize_with(name)
    pieces = [tokenize(before + piece)[len(tokenize(before)) :] for before, piece in cut_text(text, tokenize, size)]
    assert [token for piece in pieces for token in piece] == tokenize(text)


@pytest.mark.parametrize("line", ["to be or not ", "語。語。\n"])
def test_ordinary_text_has_short_pieces(line):
    assert max(len(piece) for _, piece in cut_text(line * 500, tokenize_with("bytes"), 300)) < 320

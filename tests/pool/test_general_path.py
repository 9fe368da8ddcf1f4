"""A family whose whole body, embedding included, is one layer on one member."""

import torch

import potluck
from families import load_stock, stock_greedy, write_checkpoint
from pools import open_pool


def test_the_member_has_the_embedding(tmp_path):
    folder = write_checkpoint(tmp_path, "bloom", {"tie_word_embeddings": False}, torch.bfloat16)
    with open_pool(folder) as pool:
        pool.join("a")
        pool.ready("a")
        with potluck.load(folder, pool=pool.invite, draft="none", device="cpu") as model:
            tokens = model.generate("Hi", raw=True, max_tokens=6, ignore_eos=True, temperature=0).token_ids
            assert tokens == stock_greedy(load_stock(folder), model._loader.prompter.encode("Hi", None, True), 6)

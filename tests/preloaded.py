"""What forked commands have imported already."""

import gc
import importlib
import os

os.environ["TRANSFORMERS_VERBOSITY"] = os.environ["HF_HUB_VERBOSITY"] = "error"  # as the command sets them
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:1"  # these commands have only the models that are already here
_FAMILIES = (f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "qwen3_5"))
for name in ("potluck.cli.main", "potluck.api", "potluck.pool.host.server", "potluck.pool.member.life", *_FAMILIES):
    importlib.import_module(name)
importlib.import_module("transformers").AutoTokenizer  # noqa: B018
gc.freeze()

"""What forked commands have imported already."""

import gc
import importlib
import os

os.environ["TRANSFORMERS_VERBOSITY"] = os.environ["HF_HUB_VERBOSITY"] = "error"  # as the command sets them
for name in ("potluck.cli.main", "potluck.api", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
importlib.import_module("transformers").AutoTokenizer  # noqa: B018
gc.freeze()

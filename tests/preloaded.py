"""What forked commands have imported already."""

import gc
import importlib
import os

from unsupported import HAS_NET

os.environ["TRANSFORMERS_VERBOSITY"] = os.environ["HF_HUB_VERBOSITY"] = "error"  # as the command sets them
os.environ["HF_ENDPOINT"] = "http://127.0.0.1:1"  # these commands have only the models that are already here
_FAMILIES = (f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "qwen3_5"))
_OWN = "cli.main api server.routes server.server cli.plan.running cli.plan.training"
if HAS_NET:
    _OWN += " pool.host.server pool.member.agent volunteer.host.trainer volunteer.worker.start"
for name in (*(f"potluck.{name}" for name in _OWN.split()), *_FAMILIES):
    importlib.import_module(name)
importlib.import_module("transformers").AutoTokenizer  # noqa: B018
gc.freeze()

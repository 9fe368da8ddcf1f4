"""Every causal text family of the installed transformers against stock float32, on tiny checkpoints: `make families`.

With no names it rewrites the tables in docs/models.md. With names it only prints.
"""

import argparse
import gc
import itertools
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from families import random_tokens, randomise, stock_logits
from model_tables import BY_LAYER, FAILS, GENERAL, PAGE, REFUSED, UNPAGED, page_with, read_verdicts, swept_families
from pipelines import open_meta_model, open_pipeline
from potluck.checkpoint.locate import Checkpoint
from potluck.errors import UnsupportedError, first_line
from potluck.model.files import ModelFiles
from potluck.model.forward_batch import ForwardBatch
from potluck.model.paged import paged_names
from potluck.model.selfcheck import self_check
from potluck.units import GIB, MIB
from tiny_configs import tiny_config

LONG, SHORT = random_tokens(29, seed=1), random_tokens(11, seed=2)
TOLERANCE = 1e-3  # of the logits' spread
_MOST_UNPAGED = 0.25  # of the layers' weights


def _auto_class(family):
    """A wrapper is saved whole, as its makers publish it."""
    is_wrapper = "text_config" in transformers.CONFIG_MAPPING[family].sub_configs
    if is_wrapper and family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _without_timm(config, build=transformers.AutoModel.from_config, **options):
    """Gemma 3n's vision tower needs timm, which is not installed. Text never reaches it."""
    return torch.nn.Module() if config.model_type == "gemma3n_vision" else build(config, **options)


@mock.patch.object(transformers.AutoModel, "from_config", _without_timm)
def prepare(family, folder):
    """Write a tiny checkpoint, and return stock's logits for the two texts."""
    truth = folder / "logits.pt"
    if not truth.exists():
        config, auto = tiny_config(family), _auto_class(family)
        with torch.device("meta"):
            assert (count := auto.from_config(config).num_parameters()) < 3e7, f"{count} parameters are not tiny"
        torch.manual_seed(0)
        model = randomise(auto.from_config(config))
        for weight in model.parameters():
            weight.data = weight.data.bfloat16()
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):  # each token's experts
                buffer.copy_(torch.rand(len(buffer), config.n_routed_experts).topk(buffer.shape[1]).indices)
            elif name.endswith(("layer_scalar", "correction_bias", "expert_bias")):
                buffer += 0.1 * torch.randn_like(buffer)
        model.save_pretrained(folder)
        stock = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        logits = [stock_logits(stock, tokens) for tokens in (LONG, SHORT)]
        assert logits[0].isfinite().all(), "stock's logits are not finite"
        torch.save(logits, truth)
    return torch.load(truth)


def comparisons(pipeline, long, short):
    """The name of each way to feed a pipeline, the logits that it gives, and stock's."""

    def feed(tokens, batch):
        return pipeline.forward(tokens, batch, range(len(tokens)))

    yield "prompt", feed(LONG, ForwardBatch.text(0, 0, len(LONG))), long

    text = ForwardBatch.text(1, 0, len(LONG))
    for start, stop in itertools.pairwise((0, 1, 3, 4, 17, 18, 19, len(LONG))):
        name = "decoding" if stop - start == 1 else "chunked prompt"
        yield name, feed(LONG[start:stop], text[start:stop]), long[start:stop]

    one, other = ForwardBatch.text(2, 0, len(LONG)), ForwardBatch.text(3, 0, len(SHORT))
    yield "batch", feed(SHORT[:10] + LONG[:15], other[:10] + one[:15]), torch.cat([short[:10], long[:15]])
    yield "batch", feed([LONG[15], SHORT[10]], one[15:16] + other[10:]), torch.stack([long[15], short[10]])

    guesses = LONG[16:19] + SHORT[:3]
    yield "draft", feed(guesses, ForwardBatch.text(2, 16, len(guesses), tentative=True))[:3], long[16:19]
    assert pipeline.keep(2, range(19)) == 19, "a draft could not be taken back"
    fork = pipeline.fork(2)
    yield "after a draft", feed(LONG[19:], one[19:]), long[19:]
    yield "fork", feed(LONG[19:22], ForwardBatch.text(fork, 19, 3)), long[19:22]


def compare(folder, long, short):
    meta, sources, info = open_meta_model(folder)
    cuts = info.cuts[1:-1]
    arrangements = {"resident": {"tile_bytes": MIB}, "paged and split": {"ram_bytes": 0, "cuts": cuts}}
    for arrangement, options in arrangements.items():
        with open_pipeline(folder, **options) as pipeline:
            for _ in range(4):
                pipeline.new_sequence()  # so that a fork's number is not one of those in use
            for name, actual, expected in comparisons(pipeline, long, short):
                error = float((actual - expected).abs().max() / long.std())
                assert error <= TOLERANCE, f"{name}, {arrangement}: off by {error:.2g} of the logits' spread"
    self_check(meta, sources, info, GIB)


def try_family(family, folder, verbose=False):
    """The verdict, and its reason. Only a refusal from the config alone counts as one."""
    step = "no tiny checkpoint: "
    try:
        long, short = prepare(family, folder)
        step = ""
        try:
            meta = ModelFiles(Checkpoint(str(folder))).meta
        except UnsupportedError as error:
            return REFUSED, str(error)
        compare(folder, long, short)
    except Exception as error:
        if verbose:
            traceback.print_exc(limit=-4)
        return FAILS, step + (" ".join(str(error).split())[:240] or first_line(error))
    return _way_of(meta), ""


def _way_of(meta):
    if meta.is_whole:
        return GENERAL
    modules = [module for layer in meta.layers for module in layer.modules()]
    paged = sum(getattr(module, name).numel() for module in modules for name in paged_names(module))
    total = sum(weight.numel() for module in modules for weight in module.parameters(recurse=False))
    return UNPAGED if total - paged > _MOST_UNPAGED * total else BY_LAYER


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the checkpoints for the next run")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    parser.add_argument("--tables", action="store_true", help="rewrite the tables with the verdicts that they have")
    arguments = parser.parse_args()
    if arguments.tables:
        version, verdicts = read_verdicts()
        PAGE.write_text(page_with(verdicts, version), "utf-8")
        return
    gc.freeze()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    build = Path(__file__).parent.parent / "build"
    build.mkdir(exist_ok=True)
    os.environ.setdefault("POTLUCK_CACHE", str(build / "families-cache"))
    verdicts = {}
    with tempfile.TemporaryDirectory(dir=build) as temporary:
        for family in arguments.families or swept_families():
            verdicts[family], reason = try_family(
                family, (arguments.keep or Path(temporary)) / family, arguments.verbose
            )
            print(f"{family}: {verdicts[family]}. {reason}", flush=True)
    if not arguments.families:
        PAGE.write_text(page_with(verdicts, transformers.__version__), "utf-8")
    sys.exit(FAILS in verdicts.values())


if __name__ == "__main__":
    main()

"""The public Python interface."""

import dataclasses
import importlib
import inspect
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import pytest

import potluck
from released.shapes import ANSWER, STEP, TRAINED, assert_shape
from released.stored import expected, read_json, read_lines

API = ("Completion", "Model", "Stream", "Trained", "load", "train")
ERRORS = ("BudgetError", "PotluckError", "UnsupportedError", "UsageError")
MACHINE = {"ram": None, "vram": None, "device": "auto", "threads": None, "pool": None, "trust_remote_code": False}
SIGNATURES = {  # the arguments that are required, in order, and the keywords with their defaults
    "load": (["model"], MACHINE | {"quant": None, "draft": "auto", "adapter": None}),
    "train": (["model", "data", "out"], MACHINE | {"on_step": None}),
    "Model.stream": (["self", "prompt"], {}),
    "Model.generate": (["self", "prompt"], {}),
    "Model.close": (["self"], {}),
    "Stream.close": (["self"], {}),
}
FIELDS = {"Completion": [key for key in ANSWER if key != "index"], "Trained": list(TRAINED)}
ANSWERS = expected("answers")
PROMPT = ANSWERS["seed"]["prompt"]


@pytest.fixture(scope="module")
def model(shared):
    with potluck.load(shared / "model", device="cpu") as loaded:
        yield loaded


@pytest.mark.parametrize(("module", "names"), [("potluck.api", API), ("potluck.errors", ERRORS)])
def test_the_names_are_exported(module, names):
    assert set(names) <= set(potluck.__all__)
    for name in names:
        assert getattr(importlib.import_module(module), name) is getattr(potluck, name)


def test_importing_potluck_does_not_import_torch():
    program = f"import sys; from potluck import {', '.join(ERRORS)}; print('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(potluck.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "False\n"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    function = potluck
    for part in name.split("."):
        function = getattr(function, part)
    signature = inspect.signature(function)
    required, keywords = SIGNATURES[name]

    assert list(signature.parameters)[: len(required)] == required
    signature.bind(*required)  # nothing else is required
    signature.bind(**dict.fromkeys(required), **keywords)  # and each can be given by its name
    assert {key: signature.parameters[key].default for key in keywords} == keywords


@pytest.mark.parametrize("name", FIELDS)
def test_results_keep_their_fields_in_order(name):
    values = tuple(range(len(FIELDS[name])))
    result = getattr(potluck, name)(*values)
    assert list(dataclasses.asdict(result).items())[: len(values)] == list(zip(FIELDS[name], values, strict=True))


def test_the_exceptions_keep_their_bases():
    assert issubclass(potluck.PotluckError, Exception)
    assert not issubclass(potluck.PotluckError, ValueError)
    assert issubclass(potluck.UsageError, potluck.PotluckError)
    assert issubclass(potluck.UsageError, ValueError)
    assert issubclass(potluck.BudgetError, potluck.UsageError)
    assert issubclass(potluck.UnsupportedError, potluck.UsageError)
    assert potluck.BudgetError("text").needed_bytes == 0
    assert potluck.BudgetError("text", 5).needed_bytes == 5
    assert potluck.BudgetError(message="text", needed_bytes=5).args == ("text",)


def test_mistakes_raise_their_own_exceptions(samples, model):
    with pytest.raises(potluck.BudgetError) as refusal:
        potluck.load(samples / "model", ram="10MiB", device="cpu")
    assert refusal.value.needed_bytes > 10 * 2**20
    with pytest.raises(potluck.UsageError):
        potluck.load(samples / "missing")
    with pytest.raises(potluck.UsageError):
        model.generate(PROMPT, max_tokens=0)
    (samples / "model" / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(potluck.UnsupportedError):
        potluck.load(samples / "model", device="cpu")


@pytest.mark.parametrize("name", ANSWERS)
def test_each_option_gives_the_same_answer(model, name):
    options, result = ANSWERS[name]["options"], ANSWERS[name]["result"]
    completion = model.generate(PROMPT, **options)
    assert isinstance(completion, potluck.Completion)
    assert_shape(dataclasses.asdict(completion), result)

    stream = model.stream(PROMPT, **options)
    assert "".join(stream) == result["text"]
    assert_shape(dataclasses.asdict(stream.completion), result)


def test_options_may_be_given_their_defaults(model):
    defaults = dict.fromkeys(["system", "temperature", "top_p", "top_k", "seed"])
    defaults |= {"raw": False, "ignore_eos": False, "stop": (), "tools": ()}
    answer = ANSWERS["default"]
    assert model.generate(PROMPT, **defaults, **answer["options"]).token_ids == answer["result"]["token_ids"]


def test_stop_may_be_one_string(model):
    answer = ANSWERS["greedy"]
    text = answer["result"]["text"]
    stop = next(letter for letter in text[1:] if letter.isascii() and letter != text[0])
    completion = model.generate(PROMPT, stop=stop, **answer["options"])
    assert (completion.text, completion.finish_reason) == (text[: text.index(stop)], "stop")


def test_tools_reach_the_template(model):
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert model.generate(PROMPT, tools=tools, max_tokens=1).prompt_tokens > ANSWERS["seed"]["result"]["prompt_tokens"]


def test_a_prompt_is_a_string_or_messages_and_a_list_of_them_is_a_batch(model):
    options, token_ids = ANSWERS["seed"]["options"], ANSWERS["seed"]["result"]["token_ids"]
    messages = [{"role": "user", "content": PROMPT}]
    assert model.generate(messages, **options).token_ids == token_ids
    batch = model.generate([PROMPT, "Something else.", messages], **options)
    assert isinstance(batch, list)
    assert [one.token_ids == token_ids for one in batch] == [True, False, True]


def test_a_stream_is_an_iterator_that_can_be_closed(model):
    stream = model.stream(PROMPT, **ANSWERS["greedy"]["options"])
    assert isinstance(stream, potluck.Stream)
    assert isinstance(stream, Iterator)
    assert isinstance(next(stream), str)
    assert stream.completion is None
    stream.close()
    assert list(stream) == []


def test_a_model_tells_where_its_weights_are(model):
    assert isinstance(model, potluck.Model)
    assert isinstance(model.placement, Mapping)
    assert model.placement["RAM"] > 0


def test_load_takes_all_its_keywords_with_sizes_as_text_or_bytes(shared):
    answer = expected("adapter")["answer"]
    keywords = {"device": "cpu", "threads": 1, "quant": None, "draft": "none", "pool": None, "trust_remote_code": False}
    with pytest.raises(potluck.BudgetError):
        potluck.load(str(shared / "model"), ram=2**20, vram=["1GiB"], **keywords)
    model = potluck.load(str(shared / "model"), vram="1GiB", adapter=str(shared / "adapter"), **keywords)
    assert model.generate(answer["prompt"], **answer["options"]).token_ids == answer["token_ids"]
    model.close()


def test_training_with_every_default_is_the_same_run(shared, tmp_path):
    lines = []
    run = potluck.train(shared / "model", shared / "chats.jsonl", tmp_path, device="cpu", on_step=lines.append)

    assert isinstance(run, potluck.Trained)
    assert_shape(dataclasses.asdict(run), TRAINED | {"out": str(tmp_path), "method": "lora"})
    assert run.losses == pytest.approx(expected("adapter")["losses"], abs=1e-3)
    assert run.held_out_loss == pytest.approx(expected("adapter")["held_out_loss"], abs=1e-3)
    assert lines == read_lines(tmp_path / "metrics.jsonl")
    assert_shape(lines[0], STEP | {"step": 1, "held_out_loss_before": float})
    assert_shape(lines[-1], STEP | {"step": len(lines), "held_out_loss": float})

    released = shared / "adapter"
    assert set(os.listdir(released)) <= set(os.listdir(tmp_path))
    assert_shape(read_json(tmp_path / "adapter_config.json"), read_json(released / "adapter_config.json"))
    measured = {"tokens_per_s": float, "saving_s": float, "peak_ram_bytes": int, "result": list}
    assert_shape(read_json(tmp_path / "potluck.json"), read_json(released / "potluck.json") | measured)

"""Structured output and penalties through the whole of decoding: with drafts, in batches and from the command line."""

import dataclasses
import json

import jsonschema
import pytest

import potluck
from ggufs import write_gguf
from potluck.inference.speculative import candidates
from potluck.inference.speculative.controller import DraftController
from potluck.options import GenerationOptions
from potluck.planner import decide
from potluck.progress import silent
from processes import forked
from structured import WORD, record

SCHEMA = record(name=WORD, sizes={"type": "array", "items": {"enum": [10, 20, 345]}, "minItems": 4, "maxItems": 6})
SAMPLED = {"temperature": 0.8, "top_k": 20, "seed": 7}
PENALISED = {"frequency_penalty": 0.4, "presence_penalty": 0.3, "logit_bias": {7: 1.5}, "max_tokens": 24}
OPTIONS = [{"schema": SCHEMA}, {"schema": SCHEMA} | SAMPLED, PENALISED, PENALISED | SAMPLED | {"min_p": 0.2}]


@pytest.fixture(scope="module")
def model(tiny):
    with potluck.load(tiny("llama"), device="cpu", draft="none") as model:
        yield model


@pytest.fixture(scope="module")
def answers(model):
    return [model.generate("Hi", **options) for options in OPTIONS]


def test_answers_are_valid_and_forced_tokens_take_no_pass(answers):
    for answer in answers[:2]:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
        assert answer.finish_reason == "stop"
        assert answer.passes <= len(answer.token_ids) - len('{"name": ", "sizes": [')


def test_an_answer_that_is_forced_whole_takes_one_pass(model):
    answer = model.generate("Hi", schema={"const": [1, "a"]})
    assert (answer.text, answer.finish_reason, answer.passes) == ('[1, "a"]', "stop", 1)


@pytest.mark.parametrize("source", ["model", "self-draft", "n-grams"])
def test_drafts_change_no_token(tiny, answers, monkeypatch, source):
    monkeypatch.setattr(DraftController, "seconds", lambda self, rows: 60 + rows)
    monkeypatch.setattr(decide, "_RESIDENT_SHARE", float("inf"))
    if source == "n-grams":
        monkeypatch.setattr(candidates, "automatic_drafts", lambda *_: [])
    with potluck.load(tiny("llama"), device="cpu", draft=tiny("llama") if source == "model" else "auto") as model:
        drafted = [model.generate("Hi", **options) for options in OPTIONS]
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in answers]
    if source != "n-grams":
        assert all(one.passes < plain.passes for one, plain in zip(drafted, answers, strict=True))


def test_a_batch_changes_no_token(model, answers):
    for options, alone in zip(OPTIONS, answers, strict=True):
        assert model.generate(["Something else", "Hi"], **options)[1].token_ids == alone.token_ids


def test_forced_tokens_have_log_probabilities_too(model, answers):
    request = dataclasses.replace(model._loader.request("Hi", GenerationOptions(schema=SCHEMA)), top_scores=0)
    outputs = [output for _, output in model._loaded.new_scheduler().run([(0, request)], silent)]
    assert [score.token for output in outputs for score in output.scores] == answers[0].token_ids[:-1]


def test_max_tokens_cuts_forced_tokens_short(model, answers):
    answer = model.generate("Hi", schema=SCHEMA, max_tokens=4)
    assert (answer.token_ids, answer.finish_reason) == (answers[0].token_ids[:4], "length")


def test_a_bias_for_a_token_that_the_model_lacks(model):
    with pytest.raises(potluck.UsageError, match="the token 9999, and the last is"):
        model.generate("Hi", logit_bias={9999: 1})


def test_a_gguf_file_from_the_command_line(tiny, tmp_path):
    write_gguf(tiny("llama"), path := tmp_path / "model.gguf")
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    with potluck.load(path, device="cpu", draft="none") as model:
        expected = model.generate("Hi", schema=SCHEMA, frequency_penalty=2, logit_bias={20: 100})
    flags = ["--schema", schema, "--frequency-penalty", 2, "--logit-bias", "20=100", "--device", "cpu"]
    assert forked("run", path, "Hi", *flags)[:2] == (0, expected.text + "\n")
    jsonschema.validate(json.loads(expected.text), SCHEMA)

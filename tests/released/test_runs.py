"""The folders of training runs: unfinished ones go on, and a finished one is used."""

import pytest

import potluck
from released.driving import CPU, flags, json_of, succeed
from released.stored import expected, is_untouched, read_json

SAVED_STEP = 2  # each of the unfinished runs had taken one more


@pytest.mark.parametrize("name", ["lora", "full"])
def test_an_unfinished_run_goes_on_from_its_saved_step(samples, name):
    released, out, lines = expected("runs")[name], samples / name, []
    saved_lines = (out / "metrics.jsonl").read_text().splitlines()[:SAVED_STEP]
    data = samples / released["data"]
    run = potluck.train(samples / "model", data, out, device="cpu", on_step=lines.append, **released["options"])

    assert [line["step"] for line in lines] == [3, 4, 5, 6]
    assert (out / "metrics.jsonl").read_text().splitlines()[:SAVED_STEP] == saved_lines
    assert run.losses == pytest.approx(released["losses"], abs=1e-3)
    assert run.held_out_loss == pytest.approx(released["held_out_loss"], abs=1e-3)
    assert read_json(out / "potluck.json")["finished"]
    assert not (out / "state").exists()


def test_the_command_goes_on_too_but_not_with_other_settings(samples):
    released = expected("runs")["lora"]
    model, data, out = samples / "model", samples / released["data"], samples / "lora"
    with pytest.raises(potluck.UsageError):
        potluck.train(model, data, out, device="cpu", **released["options"] | {"seed": 1})
    result = json_of("train", model, "--data", data, "--out", out, *flags(released["options"]), *CPU)
    assert result["losses"] == pytest.approx(released["losses"], abs=1e-3)


def test_a_finished_run_is_reported_and_not_trained_again(samples):
    run = potluck.train(samples / "model", samples / "chats.jsonl", samples / "adapter", device="cpu")
    assert (run.losses, run.held_out_loss) == (expected("adapter")["losses"], expected("adapter")["held_out_loss"])
    assert is_untouched(samples / "adapter" / "adapter_model.safetensors")


def test_a_finished_adapter_loads(samples):
    data, adapter = samples / "chats.jsonl", samples / "adapter"
    result = json_of("eval", samples / "model", "--data", data, "--adapter", adapter, *CPU)
    assert result["loss"] == pytest.approx(expected("adapter")["loss"], abs=1e-3)


@pytest.mark.parametrize("command", ["export", "merge"])
def test_a_finished_adapter_is_exported_and_merged(samples, tmp_path, command):
    out, answer = tmp_path / "out", expected("adapter")["answer"]
    succeed(command, samples / "adapter", "--out", out)
    loading = {"model": out} if command == "export" else {"model": samples / "model", "adapter": out}
    with potluck.load(**loading, device="cpu") as model:
        assert model.generate(answer["prompt"], **answer["options"]).token_ids == answer["token_ids"]

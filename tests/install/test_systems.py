"""The commands for one machine, with what only Linux has taken away. They must give what they give with it."""

import functools
import json
import os
import signal
import urllib.request
from pathlib import Path

import pytest

import potluck
from install.systems import macos, windows
from learning import export
from processes import Command, forked, until

PROMPT, CPU = "Café, 日本語", ("--device", "cpu")
TRAINING = {"steps": 3, "batch_size": 2, "save_every": 1, "holdout": 0, "device": "cpu"}
GREEDY = ("--max-tokens", 24, "--ignore-eos", "--temperature", 0, "--threads", 2, *CPU)


def paging(system, dies_at=None):
    """With weights and training state on the disk. It is killed amid the update that follows save number `dies_at`."""
    system()
    from potluck.memory.pager import Pager
    from potluck.memory.train_state import TrainState
    from potluck.training.folder import RunFolder

    resize, save, TrainState.load = Pager.resize, RunFolder.save, lambda *_: False
    Pager.resize = lambda self, allowed_bytes: resize(self, min(allowed_bytes, self.full_bytes * 3 // 4))
    RunFolder.save = lambda self, saved: os._exit(9) if saved.step == dies_at else save(self, saved)


def on(system, *arguments, **options):
    code, out, err = forked(*arguments, "--debug", prepare=functools.partial(paging, system), **options)
    assert code == 0, err
    return out, err


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}, sorted(os.listdir(folder))


@pytest.fixture(scope="module")
def usual(tiny):
    with potluck.load(tiny("llama"), device="cpu", draft="none") as model:
        return model.generate(PROMPT, max_tokens=24, ignore_eos=True, temperature=0)


@pytest.fixture
def data(tmp_path):
    rows = ({"prompt": f"{PROMPT} {number}", "completion": "¡Sí!\r\n\x1a"} for number in range(6))
    (path := tmp_path / "données.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    return path


@pytest.mark.parametrize(("system", "locale"), [(windows, "utf-8"), (macos, "ascii")])
def test_run(system, locale, tiny, usual):
    prompt = PROMPT.encode().decode(locale, "surrogateescape")  # as Python reads an argument
    result = json.loads(on(system, "run", tiny("llama"), prompt, *GREEDY, "--draft", "none", "--json")[0])
    assert result["token_ids"] == usual.token_ids
    assert result["bytes_read"] > 24 * 50_000
    assert 100e6 < result["peak_ram_bytes"] < 2e9


@pytest.mark.parametrize("encoding", ["", "ascii"], ids=["a file gets UTF-8", "a console gets what it can show"])
def test_chat_in_a_code_page(tiny, usual, encoding):
    env = {"PYTHONIOENCODING": encoding, "TTY_COMPATIBLE": "1", "TERM": "xterm"}
    prepare = functools.partial(paging, windows)
    chat = Command("chat", tiny("llama"), *GREEDY, stdin=f"{PROMPT}\r\n".encode(), env=env, prepare=prepare)
    code, out, err = chat.wait()
    assert (code, usual.text.isascii(), "Starting" in err, "\\u" in err) == (0, False, True, False), err
    assert out.rstrip() == usual.text.encode(encoding or "utf-8", "replace").decode().rstrip()


def test_serve_answers_and_stops_on_ctrl_c(tiny, usual):
    prepare = functools.partial(paging, windows)
    server = Command("serve", tiny("llama"), "--listen", "127.0.0.1:0", *GREEDY, prepare=prepare)
    try:
        until(lambda: server.out or not server.running)
        assert server.running, server.err
        body = json.dumps({"messages": [{"role": "user", "content": PROMPT}]}).encode()
        request = urllib.request.Request(
            f"{server.out.strip()}/chat/completions", body, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            assert json.load(answer)["choices"][0]["message"]["content"] == usual.text
        server.signal(signal.SIGINT)
        assert server.wait(60)[0] == 130
    finally:
        server.kill()


def test_train_is_killed_and_goes_on_and_its_result_is_merged(tiny, data, tmp_path):
    out, options = tmp_path / "résultat", TRAINING | {"method": "full"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    arguments = ["train", tiny("llama"), "--data", data, "--out", out, *flags, "--threads", 1, "--json"]
    code, _, err = forked(*arguments, prepare=functools.partial(paging, windows, 2))
    assert code == 9, err
    result, err = on(windows, *arguments)
    assert "Going on from step 1." in err
    assert json.loads(result)["losses"] == potluck.train(tiny("llama"), data, tmp_path / "usual", **options).losses
    assert contents(out) == contents(tmp_path / "usual")

    on(windows, "merge", out, "--out", tmp_path / "update.safetensors")
    on(windows, "merge", tmp_path / "update.safetensors", "--out", tmp_path / "merged")
    assert contents(tmp_path / "merged")[0].keys() == contents(out)[0].keys()


def test_export_eval_plan_and_cache(tiny, data, tmp_path, own_cache):
    adapter = Path(potluck.train(tiny("llama"), data, tmp_path / "adapter", **TRAINING).out)
    on(windows, "export", adapter, "--out", tmp_path / "folded")
    export(adapter, tmp_path / "usual")
    assert contents(tmp_path / "folded") == contents(tmp_path / "usual")

    scoring = ["eval", tiny("llama"), "--data", data, "--quant", "int8", "--json", *CPU]
    assert json.loads(on(windows, *scoring)[0])["loss"] == json.loads(forked(*scoring)[1])["loss"]
    assert json.loads(on(windows, "plan", tiny("llama"), "--json", *CPU)[0])["fits"]
    (file := tmp_path / "cache" / "rates" / "one.json").parent.mkdir(parents=True)
    file.touch()
    on(windows, "cache", "clear", env={"POTLUCK_CACHE": str(tmp_path / "cache")})
    assert not file.parent.exists()

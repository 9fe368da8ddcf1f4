"""Replies from end to end, with a tiny model that follows a script."""

import functools
import json

import pytest
import transformers

import potluck
from families import TEMPLATE, load_stock, stock_greedy
from ggufs import write_gguf
from hubs import open_hub
from learning import export
from potluck.inference import sampler
from processes import forked

START, END = 256, 257
THINKING = TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"
NAMED = {"default": TEMPLATE, "tool_use": "{{ tools[0].function.name }}!"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def follow(script, patch=setattr):
    """Every answer is the tokens of `script`. Prompts end with a line feed, which the script must not have."""

    def scripted(logits, sampling, history):
        return script[[*history][::-1].index(198)]

    patch(sampler, "sample", scripted)


def tokens_of(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(text)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(path):
    return potluck.load(path, device="cpu", draft="none")


def test_a_stop_string_may_hold_a_special_token(tiny, monkeypatch):
    follow(tokens_of(tiny("llama"), "one<|start|>two<|end|>"), monkeypatch.setattr)
    stops = {"<|start|>": "one", "e<|start|>t": "on", "et": "on", "<|start|>x": "onetwo", "start": "onetwo"}
    with load(tiny("llama")) as model:
        assert {stop: model.generate("Count.", stop=stop).text for stop in stops} == stops
        completion = model.generate("Count.\n", raw=True, stop=["x", "<|end|>"], ignore_eos=True)
    assert (completion.text, completion.stop_string) == ("onetwo", "<|end|>")


def test_a_turn_ends_at_its_templates_token_though_no_config_lists_it(llama_copy, monkeypatch):
    follow(tokens_of(llama_copy, "Green.<|end|>user<|start|>"), monkeypatch.setattr)
    for name in ("config.json", "generation_config.json"):
        edit(llama_copy / name, eos_token_id=START)
    edit(llama_copy / "tokenizer_config.json", eos_token="<|start|>")
    (llama_copy / "chat_template.jinja").write_text(TEMPLATE.replace("<|start|>", "#"))
    with load(llama_copy) as model:
        assert (model.generate("Hi").text, model.generate("Hi\n", raw=True).text) == ("Green.", "Green.user")


def test_linear_rope_scaling_stretches_the_context(llama_copy):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    edit(llama_copy / "config.json", max_position_embeddings=16, rope_parameters=rope)
    export(llama_copy, llama_copy / "out" / "model.gguf")
    wanted = stock_greedy(load_stock(llama_copy), tokens_of(llama_copy, "Row, row. " * 5), 4)
    for path in (llama_copy, llama_copy / "out" / "model.gguf"):
        with load(path) as model:
            assert model.generate("Row, row. " * 5, raw=True, max_tokens=4, ignore_eos=True).token_ids == wanted
            with pytest.raises(potluck.UsageError, match="holds 64,"):
                model.generate("x" * 64, raw=True)
    edit(llama_copy / "config.json", rope_parameters=rope | {"rope_type": "dynamic"})
    with load(llama_copy) as model, pytest.raises(potluck.UsageError, match="dynamic rope scaling"):
        model.generate("x" * 16, raw=True)


def test_named_templates_are_used_in_gguf_and_survive_exports(llama_copy, tmp_path):
    named = [{"name": "tool_use", "template": NAMED["tool_use"]}, {"name": "../../x", "template": "no"}]
    source = write_gguf(llama_copy, tmp_path / "a.gguf", change=lambda writer: writer.add_chat_template(named))
    export(source, tmp_path / "b")
    (tmp_path / "b" / "additional_chat_templates" / "tool_use.jinja").write_text(NAMED["tool_use"], "utf-16")
    export(tmp_path / "b", tmp_path / "c" / "c.gguf")
    for path in (source, tmp_path / "b", tmp_path / "c" / "c.gguf"):
        with load(path) as model:
            counts = [model.generate("Hi", tools=tools, max_tokens=1).prompt_tokens for tools in (TOOLS, ())]
        assert counts == [len("tide!"), len("#user\nHi#\n#assistant\n")]


def test_named_templates_are_downloaded(llama_copy, tmp_path):
    with open_hub(llama_copy) as hub:
        hub.files["additional_chat_templates/tool_use.jinja"] = NAMED["tool_use"].encode()
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        code, _, err = forked("run", "owner/model", "Hi", "--max-tokens", 1, "--device", "cpu", env=variables)
    assert (code, len([*(tmp_path / "hub").rglob("tool_use.jinja")])) == (0, 1), err


def test_a_template_may_lie_with_a_processors_settings(llama_copy):
    (llama_copy / "chat_template.jinja").unlink()
    (llama_copy / "chat_template.json").write_text(json.dumps({"chat_template": "four"}))
    with load(llama_copy) as model:
        assert model.generate("Hi", max_tokens=1).prompt_tokens == len("four")


def test_the_commands_show_reasoning_apart_and_keep_a_raw_prompts_blank_lines(llama_copy):
    (llama_copy / "chat_template.jinja").write_text(THINKING)
    script = functools.partial(follow, tokens_of(llama_copy, "<think>Hm.</think>Green.<|end|>"))
    options = [llama_copy, "--device", "cpu", "--draft", "none"]
    code, out, err = forked("run", *options, "Hi", prepare=script)
    assert (code, out, "\nHm.\n" in err, "think" in err) == (0, "Green.\n", True, False), err

    def prompt_tokens(*flags, stdin):
        code, out, err = forked("run", *options, "--json", "--max-tokens", 1, *flags, stdin=stdin)
        assert code == 0, err
        return json.loads(out)["prompt_tokens"]

    assert prompt_tokens("--raw", stdin=b"Hi\n\n\n") == len("Hi\n\n")
    quiet = len("#user\nHi#\n#assistant\n<think></think>")
    assert prompt_tokens("--chat-template-kwargs", '{"enable_thinking": false}', stdin=b"Hi\n\n\n") == quiet

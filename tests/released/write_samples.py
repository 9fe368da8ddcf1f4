"""The script that writes the samples. Run it once, on the release that introduces a format, into a new folder:

    PYTHONPATH=src:tests python tests/released/write_samples.py tests/released/samples/VERSION

Samples are never written again: they stand for what users have on their disks.
"""

import contextlib
import functools
import gzip
import itertools
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import typing
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save_file

import potluck
from families import TEMPLATE, write_checkpoint
from potluck.cli.main import app
from released.driving import ANY_PORT, CPU, first_line, flags, json_of, keep_priority, started, succeed, wait_for
from released.messages import message_classes, schema_of
from released.stored import PLACEHOLDER, read_json, read_lines, set_time

MODEL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
PROMPT = "Name a colour."
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SAMPLED = {"temperature": 1.0, "seed": 7, "max_tokens": 12, "ignore_eos": True}
ANSWERS = {
    "default": {"max_tokens": 12},
    "greedy": GREEDY,
    "seed": SAMPLED,
    "another seed": SAMPLED | {"seed": 8},
    "temperature": SAMPLED | {"temperature": 0.3},
    "top_p": SAMPLED | {"top_p": 0.3},
    "top_k": SAMPLED | {"top_k": 4},
    "system": SAMPLED | {"system": "Be brief."},
    "raw": SAMPLED | {"raw": True},
    "stop": SAMPLED | {"max_tokens": 60, "stop": ["never", *"aeiou"]},
}
SHORT = {"steps": 6, "batch_size": 2, "lr": 0.01, "holdout": 0.1}
ADAPTER = {"rank": 2, "target_modules": ["q_proj", "v_proj"]}
RUNS = {
    "lora": ("chats.jsonl", SHORT | ADAPTER),
    "full": ("text.txt", SHORT | {"method": "full", "seq_len": 24}),
}
SAVED_STEP = 2
LARGE_BYTES = 16 * 1024


def main(target):
    target.mkdir(parents=True)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch).resolve() / "samples"
        work.mkdir()
        os.environ["POTLUCK_CACHE"] = str(work.parent / "cache")
        write_inputs(work)
        expected = {
            "answers": write_answers(work),
            "runs": {name: write_unfinished_run(work, name, *RUNS[name]) for name in RUNS},
            "adapter": write_adapter(work),
            "updates": write_updates(work),
            "cache": write_cache(work),
            "pool": write_pool(work),
            "volunteers": write_volunteers(work),
        }
        write_table(work / "expected.json", expected)
        write_table(work / "commands.json", describe_commands())
        write_messages(work)
        pack(work, target)


def write_inputs(work):
    model = write_checkpoint(work / "model", "llama", MODEL, torch.bfloat16)
    weights = load_file(model / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith("proj.weight"):
            tensor *= 2.5  # or so small a model would repeat one token, whatever the prompt
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    (model / "chat_template.jinja").write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE)
    for path in model.iterdir():
        set_time(path)
    (work / "text.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(40)) + "\n")
    with (work / "chats.jsonl").open("w") as file:
        for n in range(20):
            turns = [{"role": "user", "content": f"{n} + {n}?"}, {"role": "assistant", "content": f"It is {2 * n}."}]
            print(json.dumps({"messages": turns}), file=file)


def write_answers(work):
    answers = {}
    with potluck.load(work / "model", device="cpu") as model:
        ending = ending_options(model)
        for name, options in (ANSWERS | {"end": ending, "ignore_eos": ending | {"ignore_eos": True}}).items():
            answer = model.generate(PROMPT, **options)
            result = {"text": answer.text, "token_ids": answer.token_ids, "prompt_tokens": answer.prompt_tokens}
            result["finish_reason"] = answer.finish_reason
            answers[name] = {"prompt": PROMPT, "options": options, "result": result}
    return answers


def ending_options(model):
    """Those of an answer that soon meets the end token."""
    candidates = ({"temperature": 1.0, "seed": seed, "max_tokens": 12} for seed in itertools.count())
    return next(one for one in candidates if 2 < len(model.generate(PROMPT, **one).token_ids) < 12)


def tokens_of(model, **loading):
    with potluck.load(model, device="cpu", **loading) as loaded:
        token_ids = loaded.generate(PROMPT, **GREEDY).token_ids
    return {"prompt": PROMPT, "options": GREEDY, "token_ids": token_ids}


class Stopped(Exception):
    pass


def write_unfinished_run(work, out, data, options, pool=None):
    """It has stopped one step past its last save. Return what the same run gives if nothing stops it."""

    def stop(line):
        if line["step"] > SAVED_STEP:
            raise Stopped

    train = functools.partial(potluck.train, work / "model", work / data, device="cpu", **options)
    with contextlib.suppress(Stopped):
        train(work / out, pool=pool, save_every=SAVED_STEP, on_step=stop)
    whole = train(work.parent / "whole" / out)
    return {"data": data, "options": options, "losses": whole.losses, "held_out_loss": whole.held_out_loss}


def write_adapter(work):
    """A finished run with every default."""
    run = potluck.train(work / "model", work / "chats.jsonl", work / "adapter", device="cpu")
    return {
        "losses": run.losses,
        "held_out_loss": run.held_out_loss,
        "answer": tokens_of(work / "model", adapter=work / "adapter"),
        "loss": json_of("eval", work / "model", "--data", work / "chats.jsonl", "--adapter", run.out, *CPU)["loss"],
    }


def write_updates(work):
    """Each is of another run. The base has a relative name, as a checksum covers it."""
    (work / "updates").mkdir()
    in_work = functools.partial(os.chdir, work)
    runs = {"32": (32, {"steps": 2}), "4": (4, {"steps": 3}), "2": (2, {"steps": 5})}
    runs["scratch"] = (2, {"steps": 2, "from_scratch": True, "seed": 3})
    for name, (bits, options) in runs.items():
        run = work.parent / f"run-{name}"
        potluck.train(work / "model", work / "text.txt", run, device="cpu", **RUNS["full"][1] | options)
        out = work / "updates" / f"{name}.safetensors"
        succeed("merge", run, "--out", out, "--bits", bits, "--model", "model", prepare=in_work)
    merged = work.parent / "merged"
    succeed("merge", work / "updates" / "scratch.safetensors", "--out", merged, prepare=in_work)
    weights = load_file(merged / "model.safetensors")
    return {"scratch": {name: tensor.flatten()[:4].tolist() for name, tensor in weights.items()}}


def write_cache(work):
    succeed("export", work / "model", "--out", work.parent / "model.gguf", "--quant", "int8")
    shutil.copy(work.parent / "model.gguf", work)
    expected = {
        "gguf": tokens_of(work / "model.gguf"),
        "int4_loss": json_of("eval", work / "model", "--data", work / "text.txt", "--quant", "int4", *CPU)["loss"],
    }
    cache = Path(os.environ["POTLUCK_CACHE"])
    shutil.copytree(cache / "derived", work / "cache" / "derived")
    (copy,) = (cache / "quantised").iterdir()
    shutil.copytree(copy, work / "cache" / "quantised" / "int4")  # its real name is a digest of the model's path
    return expected


def write_pool(work):
    """A host and a member that were killed, and a run that had stopped in their pool."""
    host_folder = work / "pool" / "host"
    with started("host", work / "model", "--dir", host_folder, "--listen", ANY_PORT) as host:
        invite = first_line(host)
        with join(invite, work / "pool" / "removed", "mallory") as removed:
            wait_for(lambda: json_of("status", invite)["ready"], host, removed)
            succeed("members", host_folder, "remove", "mallory")
            removed.wait()
        shutil.rmtree(work / "pool" / "removed" / "model")
        with join(invite, work / "pool" / "member", "ada") as member:
            wait_for(lambda: json_of("status", invite)["ready"], host, member)
            potluck.load("model", pool=invite, device="cpu").close()  # so that every file has been hashed
            expected = write_unfinished_run(work, "pool/run", *RUNS["lora"], pool=invite)
            wait_for(lambda: not read_json(host_folder / "host.json")["trainer"], host, member)
            host.kill()
    return expected


def join(invite, folder, name):
    return started("join", invite, "--dir", folder, "--name", name, "--listen", "none", *CPU, prepare=keep_priority)


def write_volunteers(work):
    """A host and a volunteer as a power cut would leave them, with an update that waits for its round."""
    options = ADAPTER | {"steps": 24, "sync_every": 2, "seq_len": 24, "batch_size": 2, "lr": 0.05, "holdout": 0.1}
    live = work.parent / "volunteers"
    arguments = ["train", work / "model", "--data", work / "text.txt", "--out", live / "host", *flags(options), *CPU]
    with (
        started(*arguments, "--volunteers", "--listen", ANY_PORT) as host,
        join(first_line(host), live / "volunteer", "grace") as volunteer,
    ):

        def frozen_with_an_update():
            host.signal(signal.SIGSTOP)
            rounds = read_json(live / "host" / "state" / "crowd.json")["rounds"]
            arrived = [task["round"] for task in rounds["tasks"].values() if task["delivered"]]
            if rounds["version"] >= 6 and rounds["version"] in arrived:
                return rounds["version"]
            host.signal(signal.SIGCONT)
            return None

        version = wait_for(frozen_with_an_update, host, volunteer, pause_s=0.002)
        volunteer.signal(signal.SIGSTOP)
        shutil.copytree(live, work / "volunteers", symlinks=True)
        host.signal(signal.SIGCONT)
        volunteer.signal(signal.SIGCONT)
        assert host.wait()[0] == 0, host.err
    lines = read_lines(live / "host" / "metrics.jsonl")
    return {"options": options, "rounds": len(lines), "next_round": lines[version]}


# Commands

TEXT_VALUES = {  # by metavar
    "SIZE": ["1GiB"],
    "SIZE[,SIZE]": ["1GiB", "1GiB,2GiB"],
    "RATE": ["10Mbit/s", "3GB/s"],
    "HOST:PORT": [ANY_PORT],
    "HOST:PORT|none": [ANY_PORT, "none"],
    "DEVICE": ["auto", "cpu", "mps", "cuda", "cuda:0,cuda:1"],
    "auto|none|MODEL": ["auto", "none"],
    "N": ["2B"],
    "A,B": ["q_proj,v_proj"],
    "prompt=Q,completion=A": ["prompt=Q,completion=A"],
    "TEXT": ["word"],
    "KEY": ["word"],
    "NAME": ["word"],
}


def describe_commands():
    group = typer.main.get_command(app)
    context = typer.Context(group)
    commands = {"": group} | {name: group.get_command(context, name) for name in group.list_commands(context)}
    return {name: dict(describe_parameters(command)) for name, command in commands.items()}


def describe_parameters(command):
    """Arguments are named by their places, and options by each of their flags."""
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        fields = {"required": one.required, "default": one.default, "repeats": one.multiple or one.nargs == -1}
        fields["accepts"] = accepted_values(one)
        if one in arguments:
            yield f"argument {arguments.index(one) + 1}", fields
            continue
        for flag in one.opts:
            yield flag, fields | {"switch": one.is_flag, "variable": one.envvar}


def accepted_values(parameter):
    """All its choices, or an example of its type. Paths and names of models have none."""
    kind = parameter.type_descriptor.annotation
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if kind is int:
        return ["2"]
    if kind is float:
        return ["0.5"]
    return TEXT_VALUES.get(parameter.metavar, [])


# Messages

FIELD_VALUES = {  # where a schema does not say all that is checked
    "addresses": ["127.0.0.1:7685", "[::1]:7685"],
    "options": {
        "method": "lora",
        "rank": 4,
        "alpha": 6.0,
        "target_modules": ["q_proj"],
        "lora_dropout": 0.1,
        "quant": "int8",
        "steps": 9,
        "seq_len": 64,
        "batch_size": 3,
        "lr": 0.01,
        "lr_scheduler": "linear",
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "optimizer": "muon",
        "clip": 0.5,
        "holdout": 0.2,
        "seed": 5,
        "shuffle": False,
        "columns": {"prompt": "Q"},
        "dtype": "bfloat16",
        "save_every": 4,
        "recompute": True,
    },
}


def write_messages(work):
    classes = dict(sorted(message_classes().items()))
    schemas = {name: schema_of(kind) for name, kind in classes.items()}
    write_table(work / "messages.json", schemas)
    messages = [kind.model_validate_json(json.dumps(example_of(schemas[name]))) for name, kind in classes.items()]
    (work / "messages.txt").write_bytes(b"".join(message.encode() + b"\n" for message in messages))


def example_of(schema, name="", place=0):
    """A value that is not the default, so that a field that was ignored would show."""
    if name in FIELD_VALUES:
        return FIELD_VALUES[name]
    if "anyOf" in schema:
        return example_of(schema["anyOf"][0], name, place)
    if "enum" in schema:
        return schema["enum"][-1]
    match schema["type"]:
        case "object":
            fields = enumerate(schema["properties"].items())
            return {key: example_of(field, key, place) for place, (key, field) in fields}
        case "array":
            items = schema.get("prefixItems") or [schema["items"], schema["items"]]
            return [example_of(item, place=place) for place, item in enumerate(items)]
        case "string":
            return f"c0ffee{place}" if "pattern" in schema else f"{name or 'word'}.json"
        case "integer":
            return schema.get("minimum", 0) + 1 + place
        case "number":
            return 0.5 if schema.get("maximum") == 1 else 1.5 + place
        case "boolean":
            return not schema.get("default", False)


# Keeping them in git


def write_table(path, table):
    """JSON with a line for each entry of the second level."""
    parts = []
    for name, entries in table.items():
        lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        parts.append(f"  {json.dumps(name)}: {{\n{lines}\n  }}")
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def pack(work, target):
    """The reverse of `stored.copy_samples`. Files of state are mostly padding, so they are compressed."""
    for source in sorted(work.rglob("*")):
        path = target / source.relative_to(work)
        if source.is_symlink():
            path = path.with_name(f"{path.name}.symlink")
            data = bytes(source.readlink())
        elif source.is_file():
            data = source.read_bytes()
        else:
            continue
        if path.suffix == ".json":
            data = data.replace(bytes(work), PLACEHOLDER)
        for private in (work.parent.name, str(Path.cwd()), f'"{socket.gethostname()}"'):
            assert private.encode() not in data, f"{source} names {private}"
        if path.suffix == ".bin" and len(data) > LARGE_BYTES:
            path = path.with_name(f"{path.name}.gz")
            data = gzip.compress(data, mtime=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

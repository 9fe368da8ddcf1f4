"""Downloads, by the real huggingface_hub client in its own process, from a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import save

COMMIT, OLDER = "a" * 40, "c" * 40
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "chat_template.jinja": b"template",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    ).encode(),
    "one.safetensors": save({"a": torch.ones(3)}),
    "two.safetensors": save({"b": torch.ones(5)}),
}
SPARE = [
    "README.md",
    "vocab.json",
    "modeling.py",
    "pytorch_model.bin",
    "consolidated.safetensors",
    "onnx/tokenizer.json",
]
CLIENT = """
import json, sys
from potluck.checkpoint.locate import Checkpoint
from potluck.errors import PotluckError
reports = []
try:
    tensors = Checkpoint(sys.argv[1], progress=lambda *report: reports.append(report)).tensors()
    print(json.dumps({"tensors": sorted(tensors), "reports": reports}))
except PotluckError as error:
    print(json.dumps({"error": f"{type(error).__name__}: {error}"}))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], NEEDED | {name: name.encode() for name in SPARE}
        name = path.split("/", 5)[-1]
        if "/absent" in path:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/v9" in path:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": file} for file in files]
            self.reply(200, json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode(), {})
        elif "/gated/" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            older = "/v1/" in path or OLDER in path
            files |= {"two.safetensors": save({"older": torch.ones(5)})} if older else {}
            headers = {"X-Repo-Commit": OLDER if older else COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}
            if "/huge/" in path and name.endswith(".safetensors"):
                headers["X-Linked-Size"] = str(2**59)
            if self.command == "GET":
                self.server.downloads.append(name)
            self.reply(200, files[name], headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.downloads = []
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    server.fetch = lambda name: json.loads(subprocess.check_output([sys.executable, "-c", CLIENT, name], env=env))
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_fetched_once_and_work_offline(hub):
    first = hub.fetch("owner/model")
    total = len(NEEDED["one.safetensors"] + NEEDED["two.safetensors"])
    assert first["tensors"] == ["a", "b"]
    assert first["reports"][-1] == ["Downloading owner/model", total, total]
    assert hub.fetch("owner/model") == {"tensors": ["a", "b"], "reports": []}
    assert sorted(hub.downloads) == sorted(NEEDED)
    assert hub.fetch("owner/model@v1")["tensors"] == ["a", "older"]

    hub.shutdown()
    hub.server_close()
    assert hub.fetch("owner/model")["tensors"] == ["a", "b"]
    assert hub.fetch("owner/model@v1")["tensors"] == ["a", "older"]
    assert hub.fetch("owner/other")["error"].startswith("PotluckError: cannot download owner/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/absent", "UsageError: there is no folder named owner/absent, and Hugging Face has no such model"),
        ("not a name", "UsageError: there is no folder named not a name"),
        ("./absent", "UsageError: there is no folder named ./absent."),
        ("owner/model@v9", "UsageError: owner/model has no branch, tag or commit named v9."),
        ("owner/model:Q4_K_M", "UsageError: owner/model has no GGUF files"),
        ("owner/gated", "UsageError: owner/gated is gated. Ask for access"),
        ("owner/huge", "PotluckError: owner/huge needs 1073741824 GiB more on the disk"),
    ],
)
def test_refusals_come_before_any_weights(hub, name, message):
    assert hub.fetch(name)["error"].startswith(message)
    assert not [file for file in hub.downloads if file.endswith(".safetensors")]

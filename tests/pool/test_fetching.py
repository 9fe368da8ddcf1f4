"""Where a member's layers come from: a small hub on loopback, the host, or a copy. All are checked by hash."""

import contextlib
import json
import shutil

import pytest

import potluck
from families import FAMILIES, write_checkpoint
from ggufs import write_gguf
from hubs import COMMIT, open_hub
from pools import CHUNK_BYTES, open_pool
from potluck.checkpoint.shards import index_folder
from potluck.formats import Q8_0
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import AskChunk
from potluck.net.membership.mirror import Mirror
from potluck.net.transport.invite import read_invite
from potluck.net.transport.link import Inbox, Link
from potluck.progress import silent
from processes import forked


def test_a_host_without_weights_serves_a_sharded_model_from_the_hub(tmp_path):
    folder = write_checkpoint(tmp_path / "model", *FAMILIES["llama"], max_shard_size=150_000)
    with contextlib.ExitStack() as resources:
        # It gives the host the truth, and anyone who logs in wrong bytes for part of each file.
        server = resources.enter_context(
            open_hub(folder, lambda at, headers: at == 3 * CHUNK_BYTES and headers["Authorization"])
        )
        env = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        pool = resources.enter_context(open_pool("owner/model", "--quant", "int8", env=env))
        env["HF_TOKEN"] = "hf_member"
        member = pool.join("a")
        pool.ready("a")
        code, out, err = pool.start(
            "run", "owner/model", "Hi", "--pool", pool.invite, "--json", "--max-tokens", 16, "--temperature", 0
        ).wait()
        assert (code, "Asking the host" in member.err) == (0, False), err
    with potluck.load(folder, quant="int8", device="cpu") as alone:
        assert json.loads(out)["token_ids"] == alone.generate("Hi", max_tokens=16, temperature=0).token_ids
    assert not any(name.endswith(".safetensors") for name in server.whole)
    assert {COMMIT in path for path in server.parts} == {True}


def test_a_gguf_on_the_hub_is_planned_from_its_header_hosted_and_then_run_offline(tiny, tmp_path):
    (tmp_path / "hub").mkdir()
    path = write_gguf(tiny("llama3"), tmp_path / "hub" / "m-Q8_0.gguf", lambda name: Q8_0, split_max_tensors=25)
    path.with_name("m-Q4_K_M.gguf").write_bytes(b"never read")
    name, asking = "owner/model:Q8_0", ["Hi", "--json", "--max-tokens", 16, "--temperature", 0, "--device", "cpu"]
    with open_hub(path.parent) as server:
        env = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "host")}
        env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        code, _, err = forked("plan", name, "--device", "cpu", env=env)
        assert (code, server.whole) == (0, []), err
        with open_pool(name, env=env) as pool:
            env["HF_HUB_CACHE"] = str(tmp_path / "others")
            pool.join("a")
            pool.ready("a")
            results = [pool.start("run", model, *asking, "--pool", pool.invite).wait() for model in (name, path)]
        assert sorted(server.whole) == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    results.append(forked("run", name, *asking, env=env | {"HF_HUB_CACHE": str(tmp_path / "host")}))
    with potluck.load(path, device="cpu") as alone:
        expected = alone.generate("Hi", max_tokens=16, temperature=0).token_ids
    assert [err if code else json.loads(out)["token_ids"] for code, out, err in results] == [expected] * 3


def test_a_mirror_resumes_repairs_and_refuses_a_wrong_copy(six, tmp_path, monkeypatch):
    send, asked, tensors = Link.send, [], list(index_folder(six).values())

    def noting(link, message):
        if isinstance(message, AskChunk):
            asked.append(message)
        send(link, message)

    def corrupting(inbox):
        envelope = inbox.poll(30)
        envelope.payload.reverse()
        return envelope

    monkeypatch.setattr(Link, "send", noting)
    with open_pool(six) as pool, contextlib.closing(Dialer(read_invite(str(pool.invite)))) as dialer:
        description = dialer.dial("status")[1].description

        def fetch(local=None, progress=silent):
            asked.clear()
            mirror = Mirror(description, tmp_path, local, dialer)
            mirror.fetch_settings(False, silent)
            mirror.fetch(index_folder(mirror.folder).values(), progress)
            return mirror.folder / "model.safetensors"

        def stop(task, done, total):
            if done > total // 2:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            fetch(progress=stop)
        path, whole = fetch(), tensors[0].path.read_bytes()
        assert (path.read_bytes(), 0 < len(asked) < len(whole) / CHUNK_BYTES / 2) == (whole, True)
        copy = shutil.copytree(six, tmp_path / "copy")
        for damaged in (path, copy / path.name):
            with damaged.open("r+b") as file:
                file.seek(50_000)
                file.write(b"damage")
        with monkeypatch.context() as patch, pytest.raises(potluck.PotluckError, match="changed since it was hashed"):
            patch.setattr(Inbox, "get", corrupting)
            fetch()
        assert (fetch().read_bytes(), [one.chunk for one in asked]) == (whole, [50_000 // CHUNK_BYTES])
        with pytest.raises(potluck.UsageError, match="differs from the pool's model"):
            fetch(copy)
        assert (copy / path.name).read_bytes()[50_000:50_006] == b"damage"
        description = description.model_copy(update={"edition": "0"})
        with pytest.raises(potluck.PotluckError, match="restarted with another model"):
            fetch()

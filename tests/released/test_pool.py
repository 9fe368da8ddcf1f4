"""A pool that starts again from its released folders, and what it says to commands, pages and released peers."""

import contextlib
import hashlib
import json
import os

import pytest

import potluck
from processes import forked
from released.driving import ANY_PORT, CPU, first_line, flags, json_of, page_state, started, succeed, wait_for
from released.peer import dial, invite_of
from released.shapes import NUMBER, TRAINING_PAGE, Each, assert_shape
from released.stored import SAMPLES, expected, is_untouched, read_json

pytestmark = pytest.mark.xdist_group("released-pool")
HOST = read_json(SAMPLES / "pool" / "host" / "host.json")
(MIRROR,) = os.listdir(SAMPLES / "pool" / "member" / "model")
MEMBER = {"name": "ada", "layers": [0, 1], "state": "ready", "room_bytes": int, "round_trip_s": NUMBER}
POOL = {"model": "model", "quant": None, "ready": True, "training": bool, "clients": int, "joining": 0, "problem": ""}
OFFER = {"rooms": Each([int, NUMBER]), "disk_bytes": int}
OFFER |= dict.fromkeys(["disk_rate", "round_trip_s", "link_rate", "flops"], NUMBER)
STATUS = POOL | {"members": [MEMBER | {"loaded": [0, 1], "offer": OFFER}]}


@contextlib.contextmanager
def hosting(samples):
    arguments = "host", samples / "model", "--dir", samples / "pool" / "host"
    with started(*arguments, "--listen", ANY_PORT, "--web-listen", ANY_PORT) as host:
        first_line(host)
        yield host


def present_host(samples):
    """The released host, on the port that it has now. Its old one may have been taken."""
    port = read_json(samples / "pool" / "host" / "host.json")["port"]
    return HOST | {"port": port, "addresses": [f"127.0.0.1:{port}"]}


@pytest.fixture(scope="module")
def host(shared):
    with hosting(shared) as command:
        yield command


@pytest.fixture(scope="module")
def invite(shared, host):
    """An invite in the released format, to a pool that is ready."""
    invite = invite_of(present_host(shared))
    with started("join", invite, "--dir", shared / "pool" / "member", "--name", "ada", *CPU) as member:
        wait_for(lambda: json_of("status", invite)["ready"], host, member)
        yield invite


@pytest.fixture(scope="module")
def resumed(shared, invite):
    """The pool's run, taken to its end. The client's state is blanked first, so only the member's can be used."""
    released, out = expected("pool"), shared / "pool" / "run"
    state = out / "state" / read_json(out / "state" / "saved.json")["file"]
    state.write_bytes(bytes(state.stat().st_size))
    arguments = "train", shared / "model", "--data", shared / released["data"], "--out", out
    return json_of(*arguments, "--pool", invite, *flags(released["options"]), *CPU)


def test_the_host_keeps_its_identity_secret_and_members(shared, host):
    folder, present = shared / "pool" / "host", present_host(shared)
    assert (SAMPLES / "pool" / "host" / "invite").read_text() == f"{invite_of(HOST)}\n"
    assert first_line(host) == invite_of(present)
    assert (folder / "invite").read_text() == f"{invite_of(present)}\n"
    assert_shape(read_json(folder / "host.json"), present | {"trainer": str, "layers": dict})
    assert is_untouched(folder / "identity.json")


def test_the_member_keeps_its_identity_and_its_mirror(shared, invite):
    folder = shared / "pool" / "member"
    assert read_json(shared / "pool" / "host" / "host.json")["members"] == HOST["members"]
    assert os.listdir(folder / "model") == [MIRROR]
    assert is_untouched(folder / "model" / MIRROR / "model.safetensors")  # nothing was fetched again


def test_a_removed_member_stays_out(shared, invite):
    code, _, err = forked("join", invite, "--dir", shared / "pool" / "removed", "--name", "mallory", *CPU)
    assert code == 2, err


def test_a_run_goes_on_from_the_state_that_the_member_held(resumed):
    assert resumed["losses"] == pytest.approx(expected("pool")["losses"], abs=1e-3)


@pytest.mark.parametrize("place", ["pool/host", "pool/host/invite"])
def test_status_takes_the_hosts_folder_or_the_invites_file(shared, invite, place):
    def settled():
        status = json_of("status", shared / place)
        return status["ready"] and status["members"][0]["loaded"] and status

    assert_shape(wait_for(settled), STATUS)


def test_the_hosts_page(host, invite):
    shape = POOL | {"kind": "pool", "members": [MEMBER], "layer_count": 2, "model_bytes": int}
    shape |= {"tokens_per_s": NUMBER, "limited_by": str}
    assert_shape(page_state(host, lambda state: state.get("ready")), shape)


def test_a_seed_gives_the_same_tokens_through_the_pool(invite):
    answer = expected("answers")["seed"]
    with potluck.load("model", pool=invite, device="cpu") as model:
        assert model.generate(answer["prompt"], **answer["options"]).token_ids == answer["result"]["token_ids"]


def test_a_released_peer_gets_the_status_and_the_files(shared, invite):
    with dial(present_host(shared), "status") as stream:
        welcome, _ = stream.receive("Welcome")
        assert_shape(stream.receive("Status")[0], {"model": "model", "members": [{"name": "ada"}]})
    record = read_json(shared / "adapter" / "potluck.json")
    description = {"name": "model", "edition": HOST["edition"], "chunk_bytes": 4 * 2**20}
    description |= {"config": record["config"], "fingerprint": record["fingerprint"]}
    assert_shape(welcome, {"description": description})

    number = [file["name"] for file in welcome["description"]["files"]].index("model.safetensors")
    weights = (shared / "model" / "model.safetensors").read_bytes()
    with dial(present_host(shared), "files") as stream:
        stream.receive("Done")
        stream.send("AskHashes", file=number, chunks=[0])
        assert stream.receive("Hashes")[0]["digests"] == [hashlib.sha256(weights).hexdigest()]
        stream.send("AskChunk", file=number, chunk=0)
        assert stream.receive("Piece")[1] == weights


def test_the_page_of_a_run_in_the_pool(shared, invite, resumed, tmp_path):
    """This comes after the stored run, whose state it would replace, and is last as it leaves the pool claimed."""
    arguments = "train", shared / "model", "--data", shared / "chats.jsonl", "--out", tmp_path, "--steps", 10**6
    with started(*arguments, "--pool", invite, "--web-listen", ANY_PORT, *CPU) as training:
        state = page_state(training, lambda state: state.get("done"))
    assert_shape(state, TRAINING_PAGE | {"members": [{"name": "ada", "layers": [0, 1]}]})


def test_stored_hashes_are_not_computed_again(samples):
    """One is changed, so that it can be told from a new one."""
    path = samples / "pool" / "host" / "hashes.json"
    record = read_json(path)
    record["hashes"]["0 0"] = marked = "f" * 64
    path.write_text(json.dumps(record))
    with hosting(samples), dial(present_host(samples), "files") as stream:
        stream.receive("Done")
        stream.send("AskHashes", file=0, chunks=[0])
        assert stream.receive("Hashes")[0]["digests"] == [marked]


def test_members_lists_removes_and_renews_without_a_host(samples):
    folder = samples / "pool" / "host"
    assert succeed("members", folder) == "ada\n"
    succeed("members", folder, "remove", "ada")
    renewed = succeed("members", folder, "new-invite")

    record = read_json(folder / "host.json")
    assert (record["members"], record["removed"]) == ({}, [*HOST["removed"], *HOST["members"]])
    assert record["secret"] != HOST["secret"]
    assert renewed == f"{invite_of(HOST | {'secret': record['secret']})}\n"

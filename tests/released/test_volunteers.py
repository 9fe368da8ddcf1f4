"""A run with volunteers that goes on from its released folders, after both machines stopped in mid-round."""

import json

import pytest

from released.driving import ANY_PORT, CPU, first_line, flags, json_of, keep_priority, page_state, started, wait_for
from released.peer import dial, invite_of
from released.shapes import NUMBER, TRAINED, TRAINING_PAGE, Each, assert_shape
from released.stored import SAMPLES, expected, is_untouched, read_json, read_lines

pytestmark = pytest.mark.xdist_group("released-volunteers")
RELEASED = expected("volunteers")
HOST = read_json(SAMPLES / "volunteers" / "host" / "host.json")
EARLIER_LINES = read_lines(SAMPLES / "volunteers" / "host" / "metrics.jsonl")
NEXT_ROUND = RELEASED["next_round"]["step"]  # whose update had arrived
ROUND_TOKENS = RELEASED["next_round"]["tokens"]
ROUND = {"step": int, "loss": float, "held_out_loss": float, "updates": int, "refused": dict, "tokens": int}
ROUND |= {"peak_ram_bytes": int} | dict.fromkeys(["seconds", "tokens_per_s", "step_s", "merge_s"], NUMBER)


@pytest.fixture(scope="module")
def seen(shared):
    """What the host shows once it has merged the update that waited, and its result after the volunteer is back."""
    out, seen = shared / "volunteers" / "host", {}
    arguments = "train", shared / "model", "--data", shared / "text.txt", "--out", out, *flags(RELEASED["options"])
    with started(*arguments, "--volunteers", "--listen", ANY_PORT, "--web-listen", ANY_PORT, "--json", *CPU) as host:
        seen["invite"] = first_line(host)
        port = read_json(out / "host.json")["port"]
        seen["host"] = HOST | {"port": port, "addresses": [f"127.0.0.1:{port}"]}
        wait_for(lambda: read_json(out / "state" / "crowd.json")["rounds"]["version"] == NEXT_ROUND, host)
        seen["book"] = read_json(out / "state" / "crowd.json")
        seen["status"] = json_of("status", out)
        seen["page"] = page_state(host, lambda state: state.get("done") == NEXT_ROUND)
        with dial(seen["host"], "brief") as stream:
            stream.receive("Welcome")
            seen["brief"], _ = stream.receive("Brief")

        joining = "join", invite_of(seen["host"]), "--dir", shared / "volunteers" / "volunteer", "--name", "grace"
        with started(*joining, *CPU, prepare=keep_priority) as volunteer:
            assert volunteer.wait()[0] == 0, volunteer.err
        assert host.wait()[0] == 0, host.err
        seen["result"] = json.loads(host.out.splitlines()[-1])
    seen["lines"] = read_lines(out / "metrics.jsonl")
    return seen


def test_the_host_keeps_its_identity_and_secret(seen):
    assert (SAMPLES / "volunteers" / "host" / "invite").read_text() == f"{invite_of(HOST)}\n"
    assert seen["invite"] == invite_of(seen["host"])


def test_the_waiting_update_is_merged_with_the_stored_momentum(seen):
    assert seen["lines"][: NEXT_ROUND - 1] == EARLIER_LINES
    released = {key: RELEASED["next_round"][key] for key in ("step", "loss", "updates", "refused", "tokens")}
    released["held_out_loss"] = pytest.approx(RELEASED["next_round"]["held_out_loss"], abs=2e-4)
    assert_shape(seen["lines"][NEXT_ROUND - 1], released)


def test_the_book_keeps_what_it_held(seen):
    released = read_json(SAMPLES / "volunteers" / "host" / "state" / "crowd.json")
    assert_shape(seen["book"], {key: released[key] for key in ("version", "seed", "began_s", "totals")})
    assert_shape(seen["book"]["generations"][:NEXT_ROUND], released["generations"])
    waiting = {id: task for id, task in released["rounds"]["tasks"].items() if task["round"] >= NEXT_ROUND}
    rounds = {key: released["rounds"][key] for key in ("length", "dealt", "returned", "ended")}
    assert_shape(seen["book"]["rounds"], rounds | {"tasks": waiting})


def test_status_and_the_page(seen):
    member = {"name": "grace", "tokens": NEXT_ROUND * ROUND_TOKENS, "updates": NEXT_ROUND, "refused": 0}
    members = [member | {"state": "away"}]
    status = {"model": "model", "ready": True, "round": NEXT_ROUND, "rounds": int, "held_out_loss": float}
    assert_shape(seen["status"], status | {"members": members})
    assert_shape(seen["page"], TRAINING_PAGE | {"volunteers": members, "waiting": False})


def test_a_released_peer_gets_the_terms(seen):
    layout = read_json(SAMPLES / "volunteers" / "host" / "state" / "saved.json")["layout"]
    options = {key: value for key, value in RELEASED["options"].items() if key != "sync_every"}
    assert_shape(seen["brief"], {"options": options, "layout": layout, "steps": options["steps"]})


def test_the_volunteer_is_known_and_is_not_asked_again(shared, seen):
    totals = {key: sum(line[key] for line in seen["lines"]) for key in ("tokens", "updates")}
    assert totals["updates"] > NEXT_ROUND
    member = {"name": "grace", "refused": int} | totals
    assert_shape(read_json(shared / "volunteers" / "host" / "ledger.json"), {"version": 1, "members": [member]})
    assert is_untouched(shared / "volunteers" / "volunteer" / "consent.json")


def test_the_run_ends_with_a_result(shared, seen):
    out = shared / "volunteers" / "host"
    assert_shape(seen["lines"], Each(ROUND))
    assert [line["step"] for line in seen["lines"]] == list(range(1, RELEASED["rounds"] + 1))
    assert_shape(seen["result"], TRAINED | {"bytes_up": int, "bytes_down": int, "host_bytes_sent": int})
    latest = out / "latest" / "adapter_model.safetensors"
    assert latest.read_bytes() == (out / "adapter_model.safetensors").read_bytes()

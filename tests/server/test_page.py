"""The page, in the system's Chromium, under real commands."""

import contextlib
import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from playwright.sync_api import expect, sync_playwright

from pools import open_pool
from potluck.net.transport.invite import read_invite
from potluck.server.curves import Curves
from processes import Command, forked, until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "<img src=x onerror=alert(1)><b>"
PIRATE = Path(__file__).parents[2] / "examples" / "pirate.jsonl"
SMALL, WEB = ("--device", "cpu", "--threads", 1), ("--web-listen", "127.0.0.1:0")
pytestmark = pytest.mark.xdist_group("page")
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a command's page on a phone. In the end none may be too wide, have failed, or have asked another host."""
    problems, commands = [], []

    def opened(command, fragment=""):
        commands.append(command)
        url = until(
            lambda: re.search(r"http://[\d.:]+/", command.err) or (not command.running and pytest.fail(command.err))
        )[0]
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(url + fragment)
        return page

    with contextlib.closing(browser.new_context(viewport={"width": 360, "height": 740})) as context:
        yield opened
        for command in commands:
            command.kill()
        for page in context.pages:
            assert (page.evaluate("document.documentElement.scrollWidth"), page.locator("main img").count()) == (360, 0)
    assert not problems


def saying(tokens):
    """A model that gives one answer to everything, out of a pager that keeps only some tiles."""
    from potluck.inference import sampler
    from potluck.memory.pager import Pager

    def sample(logits, sampling, history):
        begun = max(count for count in range(len(tokens)) if history[len(history) - count :] == tokens[:count])
        return tokens[begun]

    resize, sampler.sample = Pager.resize, sample
    Pager.resize = lambda self, allowed_bytes: resize(self, min(allowed_bytes, self.full_bytes * 3 // 4))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_behind_a_key_with_markup_as_text(visit, tiny):
    answer = f"**{MARKUP}**`é`\n```\nx<y\n```"
    tokens = transformers.AutoTokenizer.from_pretrained(tiny("llama"))(f"{answer}<|end|>")["input_ids"]
    options = ["--listen", "127.0.0.1:0", "--api-key", "clé+1", "--draft", "none", *SMALL]
    page = visit(server := Command("serve", tiny("llama"), *options, prepare=functools.partial(saying, tokens)))
    for key in ("wrong", "clé+1"):
        expect(page.locator("#status")).to_have_text("Locked")
        expect(page.locator("#wrong")).to_be_visible(visible=key != "wrong")
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator(".layer")).to_have_count(4 + 1)
    expect(page.locator(".legend")).to_have_text(re.compile(r"(?=.*RAM, \d+\sKB)(?=.*read from disk, \d+\sKB)"))

    sent = []
    page.on("request", lambda request: request.post_data and sent.append(request.post_data_json["messages"]))
    for count, text in enumerate((MARKUP, "More"), 1):
        say(page, text)
        expect(page.locator(".turn.assistant pre")).to_have_text(["x<y"] * count)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.locator(".turn").all_text_contents()[:2] == [MARKUP, f"{MARKUP}é\nx<y\n"]
    assert [one["content"] for one in sent[1]] == [MARKUP, answer, "More"]
    expect(page.locator(".figures b").first).to_have_text(re.compile(r"^[\d.,]+$"))

    say(page, "x" * 300)
    expect(page.locator(".turns .error")).to_contain_text("the context of")
    expect(page.get_by_label("Message")).to_have_value("x" * 300)
    expect((second := visit(server, "#key=clé+1")).locator("#status")).to_have_text("Ready")
    assert "key" not in second.url
    server.kill()
    expect(page.locator("#status")).to_have_text("Not running")


def test_a_pool_and_its_clients_show_members_and_no_secret(visit, tiny):
    with open_pool(tiny("llama"), *WEB) as pool:
        page = visit(pool.host)
        expect(page.locator("main")).to_contain_text("the pool has no members")
        pool.join("a", "--name", MARKUP), pool.join("b", "--name", "RAM")
        expect(page.locator(".people li")).to_contain_text(
            [re.compile("ready.*Layers 0.1"), re.compile("ready.*Layers 2.3")]
        )
        assert set(page.locator(".people b").all_text_contents()) == {MARKUP, "RAM"}
        expect(page.locator(".figures b").nth(2)).to_have_text(re.compile(r"^[\d.,]+$"))
        state, invite = page.request.get(f"{page.url}page/state").text(), read_invite(str(pool.invite))
        assert (invite.secret in state, str(invite)[8:40] in state) == (False, False)
        assert page.request.get(f"{page.url}page/state", headers={"Host": "evil.example"}).status == 403

        client = visit(pool.start("serve", tiny("llama"), "--pool", pool.invite, "--listen", "127.0.0.1:0", *SMALL))
        expect(client.locator(".layer .member")).to_have_count(4)
        expect(client.locator(".legend")).to_contain_text(MARKUP)
        found = json.loads(forked("plan", tiny("llama"), "--pool", pool.invite, "--json", *SMALL)[1])
        assert (found["machines"], found["command"].endswith(f"--pool {pool.invite} --device cpu --threads 1")) == (
            2,
            True,
        )


def test_a_run_with_a_volunteer_to_its_end(visit, tiny, tmp_path):
    options = ["--data", PIRATE, "--out", tmp_path / "out", "--steps", 6, "--sync-every", 2, "--batch-size", 2, *SMALL]
    page = visit(host := Command("train", tiny("llama"), *options, "--volunteers", "--listen", "127.0.0.1:0", *WEB))
    expect(page.locator("main")).to_contain_text("Nobody has joined yet")
    until(lambda: host.out or not host.running)
    assert host.running, host.err
    joined = Command(
        "join", tmp_path / "out" / "invite", "--dir", tmp_path / "v", "--name", MARKUP, *SMALL, prepare=_eager
    )
    expect(page.locator("#status")).to_have_text("Finished")
    assert (host.wait()[0], joined.wait()[0]) == (0, 0)
    lines = [json.loads(line) for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()]
    assert page.locator(".figures b").all_text_contents()[:2] == [f"{lines[-1]['held_out_loss']:.3f}", "3"]
    assert (page.locator("circle.held").count(), page.locator(".people b").all_text_contents()) == (3, [MARKUP])
    expect(page.locator(".people li")).to_contain_text("100%")


def _eager():
    from potluck.cli import join

    join._NICENESS = 1


def test_a_page_beyond_this_machine_needs_a_key(tiny, tmp_path):
    code, _, err = forked(
        "host", tiny("llama"), "--dir", tmp_path, "--listen", "127.0.0.1:0", "--web-listen", "0.0.0.0:0"
    )
    assert (code, "needs --api-key" in err) == (2, True)


def test_curves_stay_small_and_follow_a_run_back_to_its_save(tmp_path):
    def write(steps, loss, rest=""):
        lines = (
            json.dumps({"step": step, "loss": loss(step), "tokens": 6, "seconds": 2}) for step in range(1, steps + 1)
        )
        (tmp_path / "metrics").write_text("\n".join([*lines, rest]))
        return curves.view()

    curves = Curves(tmp_path / "metrics")
    assert curves.view()["done"] == 0
    write(700, float, '{"step": 7')
    found = write(2000, float)
    assert (found["done"], found["tokens"], found["tokens_per_s"]) == (2000, 12000, 3)
    assert found["curves"]["trained"] == [(step, step - 3.5) for step in range(8, 2001, 8)]
    assert write(2, lambda _: 9.0)["curves"]["trained"] == [(1, 9), (2, 9)]

"""Replies' Markdown, and its route."""

import asyncio
import contextlib
import re
import urllib.error
import urllib.request
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from starlette.requests import Request

from potluck.server import markdown, pages
from potluck.server.markdown import TooComplex, render
from server.page_server import PageServer

TAGS = {"p", "br", "hr", "em", "strong", "s", "a", "code", "pre", "blockquote", "ul", "ol", "li"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}
PIECES = ["*", "**", "_", "`", "```", "\n", "\n\n", "    ", "- ", "1. ", "> ", "# ", "|", "|-:|", "x", "2", " ", '"']
PIECES += ["<b>", "<", ">", "&", "\\", "[a](", "![a](", ")", "http://a.example", "javascript:a", "/v1/models", "//a"]


@pytest.mark.parametrize(
    "text",
    [
        "x**2 + y**2",
        "a**b + c**d",
        "x**-1 + y**-1",
        "(a+b)**2 + (c+d)**(1/2) + v[0]**2",
        "π*θ*2 and 2*3*4 and (a)*(b)*(c)",
        "f(*args, **kwargs) gives x**2 or 2*x",
        "src/*.py and lib/*.py",
        "table[name]() or table[0](x)",
        "__init__ and __name__ in snake_case_words",
        "[1]: https://a.example/source",
    ],
)
def test_formulas_and_names_keep_their_characters(text):
    assert render(text) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    "text",
    [
        "**bold**, *slanted*, _slanted_, ***both***, ~~gone~~ and (**this**)",
        "**B**old, **f(x)**: **yes**/**no**",
        "这是**重点**内容",
        "# Title\n\n1. a\n   ```py\n   x**2 `y`\n   ```\n2. b\n    - c\n\n> d\ne\n\n    x**2",
        "Text\n| a | b |\n|---|---|\n| 1 | `2` |\n\n---",
    ],
)
def test_the_rest_is_as_in_stock_markdown(text):
    assert render(text) == MarkdownIt("js-default", {"breaks": True}).render(text)


def test_a_formula_in_bold_and_code_right_under_a_line():
    assert render("**x**2 + y**2**") == "<p><strong>x**2 + y**2</strong></p>\n"
    assert render("def f(x):\n    return **x** `y`") == "<p>def f(x):</p>\n<pre><code>return **x** `y`\n</code></pre>\n"


def test_an_image_is_only_a_link():
    link = '<a href="https://a.example/b.png" target="_blank" rel="noreferrer">b</a>'
    assert render("![b](https://a.example/b.png)") == f"<p>!{link}</p>\n"


class Checker(HTMLParser):
    def handle_starttag(self, tag, attrs):
        found = dict(attrs)
        assert tag in TAGS
        assert found.keys() <= {"href", "target", "rel", "title", "class", "start"}
        assert tag != "a" or re.match("https?://|mailto:", found["href"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_gives_only_harmless_markup(text):
    Checker().feed(render(text))


@pytest.mark.parametrize("address", ["javascript:a", "/v1/models", "//a.example", "data:image/png;base64,AA"])
def test_other_addresses_are_not_links(address):
    assert "<a" not in render(f"[a]({address}) <{address}>")


@pytest.mark.parametrize(
    "text", ["- a\n" * 200, "*a " * 500, "|a" * 200, "|a" * 20 + "\n" + "|-" * 20 + "\nb" * 20], ids=range(4)
)
def test_too_many_tokens_are_refused(text, monkeypatch):
    monkeypatch.setattr(markdown, "_MOST_TOKENS", 300)
    with pytest.raises(TooComplex):
        render(text)


def test_the_route_refuses_what_is_too_large_or_too_slow(monkeypatch):
    def status(body):
        try:
            opened = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{server.url}page/markdown", body
            )
        except urllib.error.HTTPError as error:
            opened = error
        with contextlib.closing(opened):
            return opened.status

    server = PageServer("serve", {})
    try:
        assert [status(body) for body in (b"", b"\xff\0", b"a" * (2**17 + 1))] == [200, 200, 413]
        monkeypatch.setattr(markdown, "_MOST_S", -1)
        assert status(b"a") == 413
    finally:
        server.kill()


def test_a_text_that_never_arrives_is_given_up(monkeypatch):
    monkeypatch.setattr(pages, "_MARKDOWN_WAIT_S", 0.01)
    request = Request({"type": "http"}, asyncio.Event().wait)
    assert asyncio.run(pages.Page("serve", "model")._markdown(request)).status_code == 408

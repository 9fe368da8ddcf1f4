"""A reply's Markdown as HTML for the page, with no raw HTML, no images, and only links to the web or to mail.

It departs from CommonMark where that would lose characters of a formula or of code.
"""

import re
import time
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.helpers import parseLinkLabel
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_inline import StateInline, emphasis, link
from markdown_it.token import Token

_MOST_S = 1.0  # of processor time
_MOST_TOKENS = 20_000  # each takes about 300 bytes
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_NO_ADDRESS = re.compile(r"\]\(\s*\)")
_RUN = re.compile(r"\*+|_+")
_SYMBOLS = r"0-9A-Za-z\u0370-\u03ff"  # Latin and Greek, and not \w: Chinese has no spaces around its bold words
_OPERAND_START, _OPERAND_END = re.compile(rf"[{_SYMBOLS}(]"), re.compile(rf"[{_SYMBOLS})\]]")


class TooComplex(Exception):
    """The text would take too much time or memory."""


def render(text: str) -> str:
    if text.count("|") > _MOST_TOKENS // 3:  # no rule is asked within a table's row, and a cell is three tokens
        raise TooComplex
    return _MARKDOWN.render(text, {"deadline": time.thread_time() + _MOST_S, "inline_steps": 0})


def _check_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    _check(state.env["deadline"], len(state.tokens))
    return False


def _check_inline(state: StateInline, silent: bool) -> bool:
    state.env["inline_steps"] += 1
    _check(state.env["deadline"], state.env["inline_steps"] // 2)
    return False


def _check(deadline: float, tokens: int) -> None:
    if tokens > _MOST_TOKENS or time.thread_time() > deadline:
        raise TooComplex


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Emphasis, but for the marks in `x**2`, `a*b`, `src/*.py` and `__init__`."""
    run = _RUN.match(state.src, state.pos, state.posMax)
    if silent or not run:
        return False
    marks, after = run[0], state.src[run.end() : run.end() + 1]
    before = state.src[run.start() - 1] if run.start() else ""
    follows_operand = _OPERAND_END.match(before)
    is_power = marks == "**" and after.isdigit()
    is_product = marks == "*" and _OPERAND_START.match(after)
    is_glob = (before, marks, after) == ("/", "*", ".")
    if "__" in marks or len(marks) > 3 or is_glob or (follows_operand and (is_power or is_product)):
        state.pending += marks
        state.pos = run.end()
        return True
    emphasis.tokenize(state, silent)
    if follows_operand:  # it may still close, as in **B**old
        for delimiter in state.delimiters[-len(marks) :]:
            delimiter.open = False
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """A link, but for the call in `table[name]()`."""
    if state.src[state.pos] != "[":
        return False
    end = parseLinkLabel(state, state.pos, disableNested=True)
    return end >= 0 and not _NO_ADDRESS.match(state.src, end) and link(state, silent)


def _paragraph(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A paragraph that ends where indented code starts. CommonMark wants an empty line between them."""
    last, stop = state.lineMax, start + 1
    while stop < last and not state.isEmpty(stop) and state.sCount[stop] - state.blkIndent < 4:
        stop += 1
    state.lineMax = stop
    paragraph(state, start, stop, silent)
    state.lineMax = last
    return True


def _link_open(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    tokens[index].attrs |= {"target": "_blank", "rel": "noreferrer"}
    return renderer.renderToken(tokens, index, options, env)


def _cell_open(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """The page's content security policy forbids style attributes, so an alignment becomes a class."""
    if style := tokens[index].attrs.pop("style", None):
        tokens[index].attrs["class"] = str(style).removeprefix("text-align:")
    return renderer.renderToken(tokens, index, options, env)


class _Markdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True})
        self.disable(["image", "reference"])  # a reference that nothing uses, such as a list of sources, would vanish
        self.block.ruler.before("table", "check", _check_block, {"alt": ["paragraph", "blockquote", "list"]})
        self.block.ruler.at("paragraph", _paragraph)
        self.inline.ruler.before("text", "check", _check_inline)
        self.inline.ruler.at("emphasis", _emphasis)
        self.inline.ruler.at("link", _link)
        self.add_render_rule("link_open", _link_open)
        self.add_render_rule("th_open", _cell_open)
        self.add_render_rule("td_open", _cell_open)

    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


_MARKDOWN = _Markdown()

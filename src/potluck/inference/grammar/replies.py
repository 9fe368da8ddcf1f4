"""The grammar of a whole reply in a family's format: optional reasoning, and then content or tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from potluck.data.replies.formats import HARMONY, CallFormat, Quoted, Tagged
from potluck.data.replies.reply import Reply
from potluck.data.schemas import Schema
from potluck.inference.grammar.arguments import QuotedArguments, TaggedArguments
from potluck.inference.grammar.lark import ANY, Lark, not_starting, quote, without
from potluck.inference.grammar.structure import Structure

_AFTER_REASONING = r'"\n"? "\n"?'


def reply_grammar(structure: Structure, reply: Reply, special: Mapping[str, int]) -> str:
    writer = _Writer(Lark(special), structure, reply)
    return writer.lark.text(writer.start())


@dataclass(frozen=True)
class _Writer:
    lark: Lark
    structure: Structure
    reply: Reply

    def start(self) -> str:
        lark, span, body = self.lark, self.reply.format.reasoning, self._body()
        if not span or not self.structure.may_reason:
            return body
        reasoning = f"{lark.until(ANY, span.closing)} {_AFTER_REASONING}"
        if self.reply.is_reasoning:
            return f"{reasoning} {body}"
        return f"({lark.literal(span.opening)} {reasoning})? {body}"

    def _body(self) -> str:
        structure, format = self.structure, self.reply.format.calls
        choices = []
        if not structure.must_call:
            choices.append(self._content())
        if structure.tools and format:
            follows_text = not structure.must_call and structure.schema is None and self.reply.format != HARMONY
            if follows_text and format.trigger:
                choices.append(f"{self.lark.until(self._text(), format.trigger)} {self._calls(format, format.trigger)}")
            else:
                choices.append(self._calls(format))
        return self.lark.either(choices)

    def _content(self) -> str:
        lark, schema, span = self.lark, self.structure.schema, self.reply.format.content
        content = lark.until(self._text(), "") if schema is None else lark.json(schema)
        if not span or self.reply.phase == "content":
            return content
        marked = f"{lark.literal(span.opening)} {content} {lark.literal(span.closing)}"
        return marked if self.reply.format == HARMONY else lark.either([marked, content])

    def _text(self) -> str:
        """The lexer's pattern for content that the parser cannot take for a call or for reasoning."""
        patterns = [ANY, *(without(format.trigger) for format in self.reply.call_formats if format.trigger)]
        if reasoning := self.reply.format.reasoning:
            patterns.append(not_starting(quote(reasoning.opening)))
        if self.reply.format.calls and not self.reply.format.calls.trigger:
            patterns += [not_starting('"{"'), rf'~("\n" {ANY})']  # or it would take the line feeds before a call
        return " & ".join(dict.fromkeys(patterns))

    def _calls(self, format: CallFormat, written: str = "") -> str:
        """All of a reply's calls, but for a start that is `written` already."""
        lark, tools = self.lark, self.structure.tools
        rests = {name: f"{self._arguments(name, format)} {lark.literal(format.after_arguments)}" for name in tools}

        def call(before_name: str) -> str:
            return lark.either(
                f"{lark.literal(before_name + name + format.after_name)} {rests[name]}" for name in tools
            )

        calls = call((format.start + format.before_name).removeprefix(written))
        if format.parallel and self.structure.parallel:
            calls += f" {call(format.between + format.before_name)}*"
        return f"{calls} {lark.literal(format.end)}"

    def _arguments(self, name: str, format: CallFormat) -> str:
        schema: Schema = self.structure.tools[name]
        match format.arguments:
            case Tagged() as tags:
                return TaggedArguments(self.lark, schema, f"the tool {name!r}").rule(tags)
            case Quoted() as notation:
                return QuotedArguments(self.lark, schema, f"the tool {name!r}").rule(notation)
        return self.lark.json(schema)

"""What a row means: a text, a chat, one message of a chat, or a prompt. Its columns' names decide."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from potluck.data.jsonrows import parse_json
from potluck.data.rows import plain
from potluck.errors import UsageError

Chat = list[dict[str, Any]]

# Each meaning, and the names that have it unless --columns says otherwise.
_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "user"),
    "completion": ("completion", "output", "response", "answer", "solution", "assistant"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "role": ("role", "from", "speaker"),
    "content": ("content", "message", "text", "value"),
    "conversation": (
        *(f"{word}_id" for word in ("conversation", "conv", "chat", "thread", "dialog", "dialogue", "session")),
        *("conversation", "chat", "thread", "id"),
    ),
    "turn": ("turn", "turn_id", "turn_index", "message_index", "position", "order"),
    "text": ("text", "content"),
}
# What each kind of row needs, and then what it may have. The first that fits is taken.
_KINDS = (
    (("role", "content"), ("conversation", "turn")),
    (("messages",), ("system",)),
    (("prompt", "completion"), ("input", "system")),
    (("text",), ()),
)
# With no answer beside it, `user` is more likely to say who asked.
_PROMPT_NAMES = {
    "messages": _NAMES["messages"],
    "prompt": (*(name for name in _NAMES["prompt"] if name != "user"), "prompts", "questions"),
    **{meaning: _NAMES[meaning] for meaning in ("input", "system", "text")},
}
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}


@dataclass(frozen=True)
class Turn:
    """One message, from a table that has a row for each."""

    conversation: str
    order: float
    message: dict[str, Any]


def parse_columns(text: str) -> dict[str, str]:
    """The column for each meaning, from text such as "prompt=Q,completion=A"."""
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise UsageError(f"cannot read --columns {text!r}. Write it like prompt=Question,completion=Answer.")
    return {meaning.strip(): name.strip() for meaning, _, name in pairs}


class Columns:
    def __init__(self, given: Mapping[str, str]) -> None:
        if unknown := set(given) - set(_NAMES):
            raise UsageError(f"--columns cannot set {min(unknown)!r}. It takes {', '.join(_NAMES)}.")
        self._given = {meaning: plain(name) for meaning, name in given.items()}
        self._kinds = [kind for kind in _KINDS if set(given) <= {*kind[0], *kind[1]}]
        if not self._kinds:
            raise UsageError(f"--columns mixes {' and '.join(given)}, which belong to different kinds of data.")

    def find(self, names: Iterable[str]) -> dict[str, str] | None:
        """The column that has each meaning, if these columns make an example."""
        present = {plain(name): name for name in names}
        if not set(self._given.values()) <= set(present):
            return None
        for needed, optional in self._kinds:
            found = dict(self._given)
            for meaning in (*needed, *optional):
                free = [name for name in _NAMES[meaning] if name in present and name not in found.values()]
                if free:
                    found = {meaning: free[0]} | found
            if set(needed) <= set(found):
                return {meaning: present[name] for meaning, name in found.items()}
        return None

    def used(self, names: Iterable[str]) -> list[str]:
        return list((self.find(names) or {}).values())

    def interpret(self, row: Any) -> str | Chat | Turn:
        if isinstance(row, str):
            return _text(row, "text")
        if isinstance(row, list):
            return _chat(row)
        if not isinstance(row, dict):
            raise UsageError("it should be an object with named fields.")
        # A table of several kinds of row has nulls in the columns of the others.
        found = self.find(row) or {}
        if any(row[name] is None for name in found.values()) and "role" not in found:
            other = self.find(name for name in row if row[name] is not None) or {}
            if other and "text" not in other and ("messages" in other) != ("messages" in found):
                found = other
        if not found:
            raise UsageError(self._advice(list(row)))
        fields = _fields(row, found)
        if "text" in fields:
            return _text(fields["text"], found["text"])
        if "role" in fields:
            return _turn(fields)
        if "messages" in fields:
            return _opening(fields, found)
        # Answers inside the prompt are context.
        asked = [message | {"weight": 0} for message in _opening(fields, found)]
        return asked + _side(fields["completion"], found["completion"], "assistant")

    def _advice(self, names: list[str]) -> str:
        found = _listed(names)
        if absent := set(self._given.values()) - set(map(plain, names)):
            return f"--columns names {min(absent)!r}, and its columns are {found}."
        return (
            f"its columns are {found}, which potluck cannot tell the meaning of. "
            "Name them with --columns prompt=NAME,completion=NAME, or text=NAME, or messages=NAME."
        )


def prompt_meanings(given: Mapping[str, str]) -> dict[str, str]:
    """What --columns says of prompts. It may name the completions too, so that training's option serves as it is."""
    if unknown := set(given) - {*_PROMPT_NAMES, "completion"}:
        raise UsageError(f"--columns cannot set {min(unknown)!r} for prompts. It takes {', '.join(_PROMPT_NAMES)}.")
    return {meaning.replace("text", "prompt"): plain(name) for meaning, name in given.items()}


def prompt_columns(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """The column that has each meaning, if these columns make a prompt."""
    free = {plain(name): name for name in names}
    found = {meaning: free.pop(name) for meaning, name in given.items() if name in free}
    found.pop("completion", None)
    if set(given) - {*found, "completion"}:
        return {}
    for meaning, known in _PROMPT_NAMES.items():
        present = [name for name in known if name in free]
        if present and meaning not in found:
            found[meaning] = free.pop(present[0])
    text = found.pop("text", None)
    if "prompt" in found or "messages" in found:
        return found
    if text is None or "role" in free:  # with a role, the text is one message of a chat
        return {}
    return found | {"prompt": text}


def prompt_of(row: Any, given: Mapping[str, str]) -> str | Chat:
    if isinstance(row, list):
        return _chat(row)
    if not isinstance(row, dict):
        return _text(row, "prompt")
    found = prompt_columns(row, given)
    if not found:
        raise UsageError(f"its columns are {_listed(row)}. Name one with --columns prompt=NAME, or messages=NAME.")
    fields = _fields(row, found)
    if "messages" in fields and "prompt" in fields:
        if fields["messages"] in (None, "", []):
            del fields["messages"]
        elif fields["prompt"] not in (None, ""):
            raise UsageError(f"it has both {found['prompt']!r} and {found['messages']!r}. Leave one out.")
    chat = _opening(fields, found)
    is_text = "messages" not in fields and len(chat) == 1 and not _is_chat(fields["prompt"])
    return chat[0]["content"] if is_text else chat


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


def _fields(row: Mapping[str, Any], found: Mapping[str, str]) -> dict[str, Any]:
    """The value of each meaning. Rows from several sources may spell one name in several ways, and fill only one."""
    meanings = {plain(name): meaning for meaning, name in found.items()}
    fields = dict.fromkeys(found)
    for name, value in row.items():
        meaning = meanings.get(plain(name))
        if meaning and value is not None:
            if fields[meaning] not in (None, value):
                raise UsageError(f"it has two columns named {plain(name)!r}. Rename one.")
            fields[meaning] = value
    return fields


def _opening(fields: Mapping[str, Any], found: Mapping[str, str]) -> Chat:
    """The system prompt, and then the messages, or the prompt with its input."""
    if "messages" in fields:
        chat = _chat(fields["messages"])
    else:
        extra = _text(fields.get("input"), "input", optional=True)
        has_prompt = fields["prompt"] not in (None, "")
        chat = _side(fields["prompt"] if has_prompt else extra, found["prompt"], "user")
        if extra and has_prompt:
            chat[-1]["content"] += f"\n\n{extra}"
    system = _text(fields.get("system"), "system", optional=True)
    return [{"role": "system", "content": system}, *chat] if system and chat[0]["role"] != "system" else chat


def _text(value: Any, name: str, optional: bool = False) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if isinstance(value, bool):
        value = str(value).lower()
    if not isinstance(value, str | int | float | Decimal | None):
        raise UsageError(f"its {name} is not text.")
    text = "" if value is None or value != value else str(value)  # a table's missing number is NaN
    if not text.strip():
        if optional:
            return ""
        raise UsageError(f"its {name} is empty.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"its {name} holds half of a character (a lone surrogate).") from error
    return text


def _side(value: Any, name: str, role: str) -> Chat:
    return _chat(value) if _is_chat(value) else [{"role": role, "content": _text(value, name)}]


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(plain(name) in _NAMES["role"] for name in first)


def _chat(value: Any) -> Chat:
    try:
        value = parse_json(value) if isinstance(value, str) else value
    except UsageError as error:
        raise UsageError(f"its messages are not a JSON list: {error}") from error
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise UsageError('its messages should be a list like [{"role": "user", "content": "Hello"}].')
    chat = []
    for message in value:
        fields = {plain(name): item for name, item in message.items() if item is not None}
        role = next((fields.pop(name) for name in _NAMES["role"] if name in fields), None)
        content = next((fields.pop(name) for name in _NAMES["content"] if name in fields), None)
        chat.append(fields | _message(role, content, bool(fields.get("tool_calls"))))
    return [message for message in chat if message["content"] or message["role"] != "system"] or chat


def _message(role: Any, content: Any, may_be_empty: bool = False) -> dict[str, Any]:
    known = _ROLES.get(plain(str(role)))
    if not known:
        raise UsageError(f"a message has the role {str(role)[:40]!r}, where user, assistant, system or tool should be.")
    return {"role": known, "content": _text(content, f"{known} message", may_be_empty or known == "system")}


def _turn(fields: Mapping[str, Any]) -> Turn:
    if "conversation" not in fields:
        raise UsageError(
            "it is one message, and no column says of which chat. Name one with --columns conversation=NAME."
        )
    conversation = _text(fields["conversation"], "conversation").strip()
    try:
        order = float(_text(fields["turn"], "turn")) if "turn" in fields else 0
        return Turn(conversation, order, _message(fields["role"], fields["content"]))
    except ValueError as error:  # the chat must not be trained on without this message
        problem = str(error) if isinstance(error, UsageError) else "its turn is not a number."
        return Turn(conversation, 0, {"error": problem})

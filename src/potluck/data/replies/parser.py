"""Finding tool calls in an answer: JSON inside `<tool_call>` tags, as Qwen writes them, or alone, as Llama 3 does."""

import json
import re
from collections.abc import Collection
from typing import Any

from potluck.data.replies.parts import ToolCall

_TAG = "<tool_call>"
_TAGGED = re.compile(rf"{_TAG}(.*?)(?:</tool_call>|$)", re.DOTALL)


class CallFinder:
    """A streaming parser that holds back text that may be a call. `names` are those of the tools that were offered."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held, self._begun = names, "", False

    def push(self, text: str) -> str:
        text = self._held + text
        if not self._names:
            return text
        if not self._begun and text.lstrip()[:1] in ("", "{", "["):
            cut = 0
        else:
            cut = next((at for at in range(len(text)) if _TAG.startswith(text[at : at + len(_TAG)])), len(text))
        self._held = text[cut:]
        self._begun |= cut > 0
        return text[:cut]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls. What is not a whole call to a known tool stays text."""
        tagged = _TAGGED.findall(self._held)
        try:
            found = [json.loads(part) for part in tagged or [self._held]]
            calls = [self._call(one) for part in found for one in (part if isinstance(part, list) else [part])]
        except (ValueError, RecursionError):
            calls = []
        if not calls:
            return self._held, []
        return _TAGGED.sub("", self._held).strip() if tagged else "", calls

    def _call(self, found: Any) -> ToolCall:
        match found:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
                if name not in self._names:
                    raise ValueError("not a known tool")
                return ToolCall(name, json.dumps(given, ensure_ascii=False))
        raise ValueError("not a call")

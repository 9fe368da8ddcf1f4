"""Round trips through the real chat templates in llama.cpp's models/templates.

    python tests/sweep_templates.py FOLDER [PATTERN]

Each must give back its reasoning, answer and calls, and must show all of a long conversation. PATTERN chooses files by
their names. The default is the families whose formats potluck knows.
"""

import json
import re
import sys
from pathlib import Path

from chat_templates import (
    ANSWER,
    ARGUMENTS,
    QUESTION,
    THOUGHT,
    TOOLS,
    calling,
    prompt_text,
    prompter_with,
    result,
    round_trip,
)
from potluck.data.replies import formats
from potluck.errors import UsageError

_KNOWN = r"qwen(?!3-asr)|qwq|meta-llama|mistral|google-gemma|glm|deepseek-ai|smollm|granite|gpt-oss|hermes|minimax-m2"
_HISTORY = [
    {"role": "developer", "content": "first rule"},
    {"role": "system", "content": "second rule"},
    QUESTION,
    calling([{"town": "Cork"}, {"town": "Cobh"}], reasoning_content="Look it up."),
    result(1),
    result(0),
    {"role": "user", "content": "and then?"},
    {"role": "assistant", "content": "low water", "reasoning_content": "Easy."},
    {"role": "system", "content": "third rule"},
    {"role": "user", "content": "thanks"},
]
_SHOWN = ("first rule", "second rule", "Cork", "Cobh", "result 0", "result 1", "and then?", "low water", "third rule")


def faults(prompter):
    try:
        text = prompt_text(prompter, _HISTORY, tools=TOOLS)
        yield from (f"the prompt lacks {words!r}" for words in _SHOWN if words not in text)
        messages = [{"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}]
        is_parallel = prompter.reply_format.calls.parallel
        groups = [ARGUMENTS] if is_parallel else [[one] for one in ARGUMENTS]
        messages += [calling(group, reasoning_content=THOUGHT) for group in groups]
        for message in messages:
            written, reader = round_trip(prompter, message)
            calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
            wanted = (THOUGHT if THOUGHT in written else "", message["content"] or "", calls)
            got = (reader.reasoning, reader.content.strip(), [json.loads(call.arguments) for call in reader.calls])
            if got != wanted:
                yield f"{written!r} is parsed as {got}"
    except UsageError as error:
        yield str(error)


def main(folder, pattern=_KNOWN):
    names = {value: name for name, value in vars(formats).items() if isinstance(value, formats.CallFormat)}
    names[formats.HARMONY.calls] = "HARMONY"
    failures = 0
    paths = [path for path in sorted(Path(folder).glob("*.jinja")) if re.search(pattern, path.stem, re.IGNORECASE)]
    assert paths, "there are no templates"
    for path in paths:
        prompter = prompter_with(path.read_text())
        found = list(faults(prompter))
        failures += bool(found)
        calls = names[prompter.reply_format.calls]
        print("FAIL" if found else "ok  ", path.stem, f"({calls})", *(f"\n       {fault[:420]}" for fault in found))
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))

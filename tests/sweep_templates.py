"""Round trips through real chat templates, such as those in llama.cpp's models/templates.

    python tests/sweep_templates.py FILE...

A template in a format that potluck knows must give back its reasoning, answer and calls, and must show all of a
long conversation. The others are listed.
"""

import json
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


def faults(prompter, tools):
    try:
        text = prompt_text(prompter, _HISTORY, tools=tools)
        yield from (f"the prompt lacks {words!r}" for words in _SHOWN if words not in text)
        messages = [{"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}]
        if tools:
            is_parallel = prompter.reply_format.calls.parallel
            groups = [ARGUMENTS] if is_parallel else [[one] for one in ARGUMENTS]
            messages += [calling(group, reasoning_content=THOUGHT) for group in groups]
        for message in messages:
            written, reader = round_trip(prompter, message, tools)
            calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
            wanted = (THOUGHT if THOUGHT in written else "", message["content"] or "", calls)
            got = (reader.reasoning, reader.content.strip(), [json.loads(call.arguments) for call in reader.calls])
            if got != wanted:
                yield f"{written!r} is parsed as {got}"
    except UsageError as error:
        yield str(error)


def main(paths):
    names = {value: name for name, value in vars(formats).items() if isinstance(value, formats.CallFormat)}
    names[formats.HARMONY.calls] = "HARMONY"
    failures = 0
    for path in map(Path, paths):
        prompter = prompter_with(path.read_text())
        try:
            prompt_text(prompter, [QUESTION], tools=TOOLS)
            tools = TOOLS
        except UsageError:
            tools = ()
        found = list(faults(prompter, tools))
        failures += bool(found)
        calls = names[prompter.reply_format.calls] if tools else "no tools"
        print("FAIL" if found else "ok  ", path.stem, f"({calls})", *(f"\n       {fault[:420]}" for fault in found))
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))

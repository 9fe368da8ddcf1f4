"""An Ollama Modelfile. Its template is in Go's language, and is worked out from what the Jinja one makes of a chat."""

import json
import re
from collections.abc import Mapping, Sequence

from potluck.data.prompts import Prompter
from potluck.errors import UsageError

_MARK = "\ue000"  # in no template
_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}{{ $answered := false }}"
    '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ if $answered }}%s{{ end }}{{ .Content }}'
    "{{ if eq (len (slice $.Messages $i)) 1 }}%s{{ else }}%s{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ $answered = true }}{{ end }}{{ end }}'
)


def modelfile(file: str, prompter: Prompter, stops: Sequence[str], parameters: Mapping[str, float]) -> str:
    template = _template(prompter) if prompter.has_template else "{{ .Prompt }}"
    lines = [f"FROM ./{file}"]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _template(prompter: Prompter) -> str | None:
    """The chat template in Go's language. None leaves it to Ollama, which recognises common templates."""
    plain = _between(prompter, "user", "assistant", "user")
    if not plain:
        return None
    opening, before_answer, after_answer, cue = plain
    # A template that has no place for a system prompt at the start gets it in the first turn.
    around = (_between(prompter, "system", "user", "assistant", "user") or [opening, "\n\n"])[:2]
    return _TEMPLATE % tuple(map(_constant, (*around, opening, after_answer, cue, before_answer)))


def _between(prompter: Prompter, *roles: str) -> list[str] | None:
    """What the template puts around these turns, if it keeps them in order. The tokenizer adds the start token."""
    turns = [{"role": role, "content": f"{_MARK}{number}"} for number, role in enumerate(roles)]
    try:
        text = prompter.render(turns, cue=True).removeprefix(prompter.tokenizer.bos_token if prompter.opening else "")
    except UsageError:
        return None
    pieces = re.split(f"{_MARK}([0-9])", text)
    return pieces[::2] if pieces[1::2] == [*map(str, range(len(roles)))] else None


def _constant(text: str) -> str:
    """The text as a Go string, in which neither braces nor quotes mean anything."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"

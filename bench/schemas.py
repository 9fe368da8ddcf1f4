"""Replies under ten JSON schemas, against as many tokens of free text. The jsonschema package judges them."""

import contextlib
import json
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jsonschema

from bench import report
from potluck import start
from potluck.inference.loader import Loaded, Loader
from potluck.inference.request import Completion
from potluck.options import GenerationOptions, ModelSpec, Resources
from potluck.progress import Reporter, silent

CITIES = ("Paris", "Lima", "Cairo", "Oslo", "Tokyo", "Nairobi", "Sydney", "Toronto", "Mumbai", "São Paulo")
_OPTIONS = GenerationOptions(system="Use JSON.", max_tokens=200, temperature=0)
_WORD = {"type": "string", "maxLength": 24}

Job = tuple[str, GenerationOptions]


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = {
    "Country of {}?": _object(country={"type": "string"}),
    "Climate of {}?": _object(climate={"enum": ["tropical", "dry", "temperate", "cold"]}, coastal={"type": "boolean"}),
    "Where is {}?": _object(
        latitude={"type": "number", "minimum": -90, "maximum": 90},
        longitude={"type": "number", "minimum": -180, "maximum": 180},
    ),
    "Sights in {}?": {"type": "array", "items": _WORD, "minItems": 2, "maxItems": 3},
    "Airport of {}?": _object(code={"type": "string", "pattern": "^[A-Z]{3}$"}, runways={"type": "integer"}),
    "Date to visit {}?": _object(date={"type": "string", "format": "date"}),
    "Mayor of {}?": _object(mayor={"anyOf": [_object(name=_WORD), {"type": "null"}]}),
    "Region of {}?": _object(name=_WORD, inside={"anyOf": [{"$ref": "#/$defs/area"}, {"type": "null"}]})
    | {"$defs": {"area": _object(name=_WORD)}},
    "Best way to {}?": {
        "oneOf": [
            _object(by={"const": "air"}, hours={"type": "integer", "minimum": 1, "maximum": 24}),
            _object(by={"const": "rail"}, sleeper={"type": "boolean"}),
        ]
    },
    "Rate {}.": {"type": "array", "prefixItems": [_WORD, {"enum": [1, 2, 3, 4, 5]}], "items": False, "minItems": 2},
}


def run(options: Namespace) -> None:
    questions = [(text.format(city), schema) for city in CITIES for text, schema in SCHEMAS.items()]
    all_jobs = [(text, replace(_OPTIONS, schema=schema)) for text, schema in questions[: options.replies]]
    loader = start.open_loader(ModelSpec(options.model, draft="none"), Resources(device="cpu"), Reporter())
    loaded = loader.load()
    with contextlib.closing(loaded.resources):
        _answer(loader, loaded, [("Hi", replace(_OPTIONS, max_tokens=2))])
        rows = []
        for at_once in options.at_once:
            jobs = all_jobs if at_once > 1 else all_jobs[: len(SCHEMAS)]
            answers, schema_s, free_s = [], 0.0, 0.0
            for first in range(0, len(jobs), at_once):  # the two take turns, as the machine's speed drifts
                own, own_s = _answer(loader, loaded, jobs[first : first + at_once])
                free = [
                    (text, replace(_OPTIONS, max_tokens=len(answer.token_ids), ignore_eos=True))
                    for (text, _), answer in zip(jobs[first:], own, strict=False)
                ]
                answers, schema_s, free_s = answers + own, schema_s + own_s, free_s + _answer(loader, loaded, free)[1]
            valid = sum(_is_valid(answer, schema) for answer, (_, schema) in zip(answers, questions, strict=False))
            tokens = sum(len(answer.token_ids) for answer in answers)
            row = [str(at_once), report.against(valid, len(jobs), "{}"), str(tokens)]
            row += [f"{tokens / sum(answer.passes for answer in answers):.2f}", f"{schema_s:.1f}", f"{free_s:.1f}"]
            rows.append([*row, report.against(free_s / schema_s, 1, "{:.2f}x")])
    header = ["Asked at once", "Valid", "Tokens", "Tokens a pass", "Under schemas, s", "Free text, s", "Speed"]
    report.table(f"Replies under {len(SCHEMAS)} schemas, with prompts and compiling", header, rows)


def _answer(loader: Loader, loaded: Loaded, jobs: Sequence[Job]) -> tuple[list[Completion], float]:
    # One token of another text comes first, so that neither side finds its prompt in the prefix cache.
    list(loaded.new_scheduler().run([(0, loader.request("-", GenerationOptions(raw=True, max_tokens=1)))], silent))
    started = time.perf_counter()
    outputs = loaded.new_scheduler().run(enumerate(loader.request(*job) for job in jobs), silent)
    done = {number: output.completion for number, output in outputs if output.completion}
    return [done[number] for number in range(len(jobs))], time.perf_counter() - started


def _is_valid(answer: Completion, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(answer.content), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        report.log(f"  invalid: {answer.text!r}")
        return False
    return True

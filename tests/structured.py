"""Schemas, small tokenizers of each kind, and random walks through a grammar."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from potluck.data.prompts import Prepared, Prompter
from potluck.data.replies.reader import ReplyReader
from potluck.data.replies.reply import Reply
from potluck.inference.grammar.compiler import GrammarCompiler
from potluck.options import GenerationOptions
from potluck.units import GIB

END = "<|end of all|>"
WORD = {"type": "string", "maxLength": 6}
_TEXT = '{"name": "town", "size": [12, 3.5], "next": null, "open": true}\n{"kind": "cat", "día": "</x>"} '


def record(*optional, **properties):
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


PETS = {"cat": record(kind={"const": "cat"}, lives={"type": "integer"}), "dog": record(kind={"enum": ["dog"]})}
NESTED = record(
    "size",
    "next",
    "day",
    name=WORD | {"minLength": 2},
    size={"type": "array", "items": {"type": "number", "minimum": -1, "maximum": 9.5}, "minItems": 1, "maxItems": 3},
    code={"type": "string", "pattern": r"^[a-c]/\d{2}$"},
    mode={"enum": ["on", 'Å "<x>"', 3, None]},
    day={"type": "string", "format": "date"},
    note={"anyOf": [WORD, {"type": "null"}, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
    pet={"oneOf": [{"$ref": "#/definitions/cat"}, {"$ref": "#/definitions/dog"}]},
    next=record("again", again={"$ref": "#/properties/next"}),
) | {"definitions": PETS, "title": "All kinds"}


def prompter_of(kind, special=(), spare_rows=0):
    """A tokenizer with some merges. The head has `spare_rows` more rows than it has tokens."""
    core = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    alphabet, fallbacks = [], []
    if kind == "sentencepiece":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder, fallbacks = decoders.Sequence(steps), [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        core.normalizer = normalizers.NFKC()  # so that some texts do not come back as they went in
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=fallbacks, show_progress=False)
    core.train_from_iterator([_TEXT.replace("\n", " ")], trainer)
    core = Tokenizer.from_str(json.dumps(json.loads(core.to_str()) | {"added_tokens": []}))
    core.add_special_tokens([END, *special])
    with tempfile.TemporaryDirectory() as folder:
        core.save(str(Path(folder, "tokenizer.json")))
        settings = {"tokenizer_class": "TokenizersBackend", "eos_token": END}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        return Prompter(Path(folder), "it", None, core.get_vocab_size() + spare_rows, False)


class Walker:
    """Stands in for a model that knows nothing: it writes any token that the grammar allows."""

    def __init__(self, prompter, room_bytes=GIB):
        self.prompter, self._compiler = prompter, GrammarCompiler(prompter, lambda: room_bytes)
        self._special = {token: prompter.tokenizer.convert_ids_to_tokens(token) for token in prompter.marks}
        # It leans towards what closes things, so that walks end.
        pieces = [prompter.tokenizer.decode([token]).strip() for token in range(prompter.vocabulary)]
        self._weights = np.array([40.0 if piece in ('"', "]", "}", ",") else 1.0 for piece in pieces])
        self._weights[list(prompter.marks)] = 40

    def reply(self, format=None, phase="start", tools=()):
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        return Reply(format, schemas, phase, special=self._special) if format else Reply(special=self._special)

    def start(self, format=None, phase="start", cue="a", **options):
        """A constraint, or None if the reply is free."""
        prompt = Prepared(self.encode(cue), self.reply(format, phase, options.get("tools", ())))
        grammar = self._compiler.compile(GenerationOptions(**options), prompt, frozenset({self.prompter.end_token}))
        return grammar and grammar()

    def encode(self, text):
        return self.prompter.tokenizer.encode(text, add_special_tokens=False)

    def accepts(self, constraint, text):
        tokens = self.encode(text)
        if constraint.allowed([], tokens) < len(tokens):
            return False
        return bool(constraint.mask(tokens)[self.prompter.end_token])

    def walk(self, constraint, seed, phrases=()):
        """The tokens of a whole answer. Now and then it tries one of `phrases`, which chance would never spell."""
        chance, answer = random.Random(seed), []
        while answer[-1:] != [self.prompter.end_token]:
            assert len(answer) < 3000
            phrase = self.encode(chance.choice(phrases)) if phrases and chance.random() < 0.3 else []
            if phrase and (count := constraint.allowed(answer, phrase)):
                answer += phrase[:count]
            elif forced := constraint.forced(answer):
                answer += forced
            else:
                allowed = np.flatnonzero(constraint.mask(answer))
                answer += chance.choices(allowed.tolist(), self._weights[allowed])
        return answer

    def read(self, answer, reply):
        reader = ReplyReader(reply, self.prompter.decode, (), ())
        for token in answer[:-1]:
            reader.push(token)
        reader.finish()
        return reader

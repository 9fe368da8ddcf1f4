"""A real server on a tiny model, whose passes a test can watch, hold and script."""

import contextlib
import functools
import http.client
import json
from urllib.parse import urlsplit

import openai
import transformers

from processes import Command, until

WITH_TOOLS = (
    "{% if tools and tools[0].function.name == 'add' %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments.a }}{% endfor %}"
    "{% if mood %}{{ mood }}{{ enable_thinking }}{% endif %}{# It may reason between <think> and </think>. #}"
)


def watched(folder):
    """Log each pass. While their files are there: hold passes, follow a script, and send keep-alives at once."""
    from potluck.inference import sampler
    from potluck.model.pipeline import Pipeline
    from potluck.server import exchange

    forward, sample, submit = Pipeline.forward, sampler.sample, exchange.Exchange.__init__
    waits = exchange._QUIET_S, exchange._STATUS_S

    def timed(self, *arguments):
        exchange._QUIET_S, exchange._STATUS_S = (0.01, 0.01) if (folder / "impatient").exists() else waits
        submit(self, *arguments)

    def logged(self, tokens, step, *rest):
        until(lambda: not (folder / "hold").exists())
        with (folder / "passes").open("a") as log:
            print(json.dumps([len(set(step.sequences)), len(tokens)]), file=log)
        return forward(self, tokens, step, *rest)

    def scripted(logits, sampling, history):
        script = json.loads(path.read_text()) if (path := folder / "script").exists() else {}
        return script.get(str(len(history)), sample(logits, sampling, history))

    Pipeline.forward, sampler.sample, exchange.Exchange.__init__ = logged, scripted, timed


class Server:
    def __init__(self, folder, model):
        self.folder, self.tokenizer = folder, transformers.AutoTokenizer.from_pretrained(model)
        options = "--listen", "127.0.0.1:0", "--api-key", "key", "--device", "cpu", "--threads", 1
        self.command = Command("serve", model, *options, prepare=functools.partial(watched, folder))
        until(lambda: self.command.out or not self.command.running)
        assert self.command.running, self.command.err
        self.url = self.command.out.strip()
        self.client = openai.OpenAI(base_url=self.url, api_key="key", max_retries=0, timeout=120)
        self.chat, self.complete = self.client.chat.completions.create, self.client.completions.create

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, {"Authorization": "Bearer key"} | headers)
        return connection

    def ask(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            return (response := connection.getresponse()).status, json.loads(response.read())

    def load(self):
        health = self.ask("/health", Authorization="")[1]
        return health["active"], health["waiting"]

    def passes(self):
        """Since this was last asked."""
        (self.folder / "passes").touch()
        lines = (self.folder / "passes").read_text().splitlines()
        (self.folder / "passes").write_text("")
        return [json.loads(line) for line in lines]

    @contextlib.contextmanager
    def having(self, name, text=""):
        (self.folder / name).write_text(text)
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def tokens(self, messages, **named):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **named)

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def saying(self, text, prompt_tokens):
        """While this is open, the answer to a prompt of that many tokens is `text`."""
        return self.having("script", json.dumps(dict(enumerate(self.tokenizer.encode(text), prompt_tokens))))

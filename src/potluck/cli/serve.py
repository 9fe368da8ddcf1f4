"""`potluck serve`: answer the apps that speak OpenAI's, Anthropic's or Ollama's API."""

import traceback
from typing import Annotated

from potluck import start
from potluck.cli import options
from potluck.cli.answers import load
from potluck.cli.display import complain, note
from potluck.cli.groups import Group, option
from potluck.cli.listening import PORT, Web, shown_name
from potluck.cli.running import Terminal, explain

_KEPT = 8  # conversations whose prefixes are kept


def main(
    terminal: Terminal,
    spec: options.Model,
    generation: options.ChatGeneration,
    resources: options.Budget,
    access: Annotated[Web, Group(Web, Web, without=("web", "web_listen"))],
    listen: Annotated[str, option("HOST:PORT", "Beyond this machine, it needs --api-key.")] = f"127.0.0.1:{PORT}",
) -> None:
    """Serve the model through OpenAI's, Anthropic's and Ollama's APIs. The answer's options are requests' defaults."""
    terminal.stop_on_termination()
    port = access.open_port(listen, "--listen")
    name = shown_name(spec.model)
    with start.starting(spec, resources, terminal) as (machine, new_loader):
        from potluck.server import routes, server
        from potluck.server.converter import Converter
        from potluck.server.engine import Engine

        api = routes.Routes(name)
        server.start_server(port.listening, api, access.api_key, port.names, routes.refuse)
        machine.reserved_bytes = server.SERVING_BYTES
        loader = new_loader()
    loader.request("Hello", generation)  # fails before the download
    loaded = load(terminal, loader, kept=_KEPT)
    engine = Engine(loaded.new_scheduler())
    about = {"chats": loader.prompter.has_template, "model_bytes": loaded.model_bytes}
    drafts_from = loaded.drafts_from and shown_name(loaded.drafts_from)
    api.open(Converter(loader, generation), engine, about | {"drafts_from": drafts_from})
    note(f"Serving {name}. Chat with it at {port.url}/, or give apps this as their base URL:")
    print(f"{port.url}/v1", flush=True)
    debug = terminal.flags["debug"]
    engine.run(traceback.print_exception if debug else lambda error: complain("error", explain(error)))

"""`potluck serve`: answer the apps that speak OpenAI's API."""

import traceback
from typing import Annotated, Any

from typer import Option

from potluck.cli import options
from potluck.cli.display import complain, note, show_download, show_placement
from potluck.cli.listening import PORT, Port, shown_name
from potluck.cli.pooling import meet, stop_on_termination
from potluck.cli.running import explain, running
from potluck.options import Resources

_KEPT = 8  # conversations whose prefixes are kept


def serve(
    model: options.ModelName,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Beyond this machine, it needs --api-key. Port 0 picks a free one.")
    ] = f"127.0.0.1:{PORT}",
    api_key: options.ApiKey = None,
    allow_host: options.AllowHost = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    ignore_eos: options.IgnoreEos = False,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    stop: options.Stop = None,
    seed: options.Seed = None,
    adapter: options.Adapter = None,
    pool: options.Pool = None,
    quant: options.Quant = None,
    draft: options.Draft = "auto",
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    debug: options.Debug = False,
) -> None:
    """Serve the model through OpenAI's API, until Ctrl-C. The answer's options are defaults for requests."""
    with running(debug) as (progress, _):
        stop_on_termination()
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        port = Port.open(listen, "--listen", api_key, allow_host)
        settings: dict[str, Any] = {"system": system, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
        settings |= {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop or (), "seed": seed}

        progress("Starting", 0, 0)
        connection = meet(pool, model, progress)
        from potluck import api
        from potluck.server import engine, routes, server
        from potluck.server.dialects.openai import convert

        own = routes.Routes(name := shown_name(model))
        server.start_server(port.listening, own.app, api_key, port.names)
        loader = api.open_loader(model, resources, quant, draft, trust_remote_code, progress, adapter, connection)
        api.make_request(loader, "Hello", **settings)  # fails before the download
        loader.set_aside(server.SERVING_BYTES)
        show_download(loader, progress)
        with loader.load(api.Workload()) as loaded:
            show_placement(loaded)
            working = engine.Engine(api.answerer_of(loader, loaded, _KEPT))
            about = {"chats": loader.prompter.has_template, "model_bytes": loaded.model_bytes}
            drafts_from = loaded.drafts_from and shown_name(loaded.drafts_from)
            own.open(convert.Converter(loader, name, settings), working, about | {"drafts_from": drafts_from})
            note(f"Serving {name}. Chat with it at {port.url}/, or give apps this as their base URL:")
            print(f"{port.url}/v1", flush=True)
            working.run(lambda error: traceback.print_exception(error) if debug else complain("error", explain(error)))

"""`potluck serve`: answer the apps that speak OpenAI's API."""

import os
import socket
import traceback
from typing import Annotated, Any

from typer import Option

from potluck.cli import options
from potluck.cli.display import complain, note, show_placement
from potluck.cli.pooling import meet, stop_on_termination
from potluck.cli.running import explain, running
from potluck.errors import UsageError
from potluck.net.address import Address, free_address
from potluck.resources import Resources

_PORT, _KEPT = 8000, 8  # conversations whose prefixes are kept


def serve(
    model: options.ModelName,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Beyond this machine, it needs --api-key. Port 0 picks a free one.")
    ] = f"127.0.0.1:{_PORT}",
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="POTLUCK_API_KEY", help="What clients must send as their key.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name by which clients reach this server. Repeatable.")
    ] = None,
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
        wanted = Address.parse(f"127.0.0.1:{listen}" if listen.isdigit() else listen, "--listen", _PORT)
        if (address := free_address(wanted)).scope != "machine" and not api_key:
            raise UsageError(f"other machines could reach {wanted}, so it needs --api-key.")
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listening = socket.create_server((address.host, address.port), family=family)
        settings: dict[str, Any] = {"system": system, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
        settings |= {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop or (), "seed": seed}

        progress("Starting", 0, 0)
        visit = meet(pool, model, progress)
        from potluck import api
        from potluck.web import asking, engine, routes, server

        name = os.path.basename(os.path.abspath(path)) if os.path.isdir(path := os.path.expanduser(model)) else model
        server.start_server(listening, own := routes.Routes(name), api_key, [wanted.host, *(allow_host or ())])
        loader = api.open_loader(model, resources, quant, draft, trust_remote_code, progress, adapter, visit)
        api.make_request(loader, "Hello", **settings)  # fails before the download
        loader.set_aside(server.SERVING_BYTES)
        with loader.load(api.Workload()) as loaded:
            show_placement(loaded)
            own.ready = asking.Asker(loader, name, settings), engine.Engine(api.answerer_of(loader, loaded, _KEPT))
            note(f"Serving {name}. Give apps this as their base URL:")
            print(f"http://{address.spelled_out()[0]}/v1", flush=True)
            own.ready[1].run(
                lambda error: traceback.print_exception(error) if debug else complain("error", explain(error))
            )

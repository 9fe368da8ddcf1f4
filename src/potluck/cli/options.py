"""The arguments that commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

_MEMORY, _ANSWER, _WEB = "Memory and devices", "The answer", "The web server"

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face name, a folder or a GGUF file.", show_default=False)
]
Adapter = Annotated[
    str | None, Option(metavar="DIR", help="A LoRA adapter for MODEL, from `potluck train` or from peft.")
]
Invite = Annotated[str, Argument(metavar="INVITE", help="From the host, or a file with it.", show_default=False)]
Pool = Annotated[str | None, Option(metavar="INVITE", help="Run the layers on a pool's members. See `potluck host`.")]
Announce = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The name that others dial, if a router forwards the port.")
]
Columns = Annotated[
    str, Option(metavar="prompt=Q,completion=A", help="What the data's columns mean. Default: by their names.")
]
Ram = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="Peak RAM of the whole process, such as 1GiB. Default: what is available.",
        rich_help_panel=_MEMORY,
    ),
]
Vram = Annotated[
    str | None,
    Option(
        metavar="SIZE[,SIZE]", help="The same for each accelerator. Default: what is free.", rich_help_panel=_MEMORY
    ),
]
Device = Annotated[
    str,
    Option(
        "--device", metavar="DEVICE", help="auto, cpu, mps, cuda, or a list: cuda:0,cuda:1.", rich_help_panel=_MEMORY
    ),
]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. Default: one a core.", rich_help_panel=_MEMORY)]
Quant = Annotated[
    Literal["int8", "int4"] | None,
    Option(help="Use smaller weights, which changes the answers a little. Default: exact.", rich_help_panel=_MEMORY),
]
Draft = Annotated[
    str,
    Option(
        metavar="auto|none|MODEL", help="Where guesses come from. They change only the speed.", rich_help_panel=_MEMORY
    ),
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.", rich_help_panel=_ANSWER)]
MaxTokens = Annotated[
    int | None,
    Option(metavar="N", help="Stop after N tokens. Default: when the context is full.", rich_help_panel=_ANSWER),
]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Go on past the model's end tokens.", rich_help_panel=_ANSWER)]
Temperature = Annotated[
    float | None,
    Option(metavar="T", help="0 picks the likeliest token. Default: the model's own.", rich_help_panel=_ANSWER),
]
TopP = Annotated[
    float | None,
    Option(metavar="P", help="Sample from the likeliest tokens that add up to P.", rich_help_panel=_ANSWER),
]
TopK = Annotated[
    int | None, Option(metavar="K", help="Sample from the K likeliest; 0 is all.", rich_help_panel=_ANSWER)
]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="Stop before this text. Repeatable.", rich_help_panel=_ANSWER)
]
Seed = Annotated[int | None, Option(metavar="N", help="The same seed gives the same text.", rich_help_panel=_ANSWER)]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"], Option(help="Of the result. The smaller ones round small changes away.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object for each result.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let the model run its own Python code.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks and other libraries' warnings.")]
ApiKey = Annotated[
    str | None, Option(metavar="KEY", envvar="POTLUCK_API_KEY", help="What visitors must give.", rich_help_panel=_WEB)
]
AllowHost = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Another name by which they reach this machine. Repeatable.", rich_help_panel=_WEB),
]
Web = Annotated[bool, Option("--web", help="Show it all on a page, for this machine's browser.", rich_help_panel=_WEB)]
WebListen = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT", help="The page's address. Beyond this machine, it needs --api-key.", rich_help_panel=_WEB
    ),
]

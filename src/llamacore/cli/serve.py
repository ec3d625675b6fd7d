"""`serve`."""

import dataclasses
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from importlib.util import find_spec

from llamacore import LlamacoreError, Lora, server
from llamacore.cli import flags, texts

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")


def serve(args: Namespace) -> None:
    """Serve a model over HTTP, with OpenAI's API and a chat page."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise LlamacoreError(f"serve needs {', '.join(missing)}. Run: pip install 'llamacore[server]'")
    limits = {limit.name: getattr(args, f"max_{limit.name}") for limit in dataclasses.fields(server.Limits)}
    defaults: dict[str, object] = {} if args.lora is None else {"lora": Lora(args.lora)}
    if args.context_shift:
        defaults["overflow"] = "shift"
    if args.reasoning_budget is not None:
        defaults["reasoning_budget"] = args.reasoning_budget
    name = args.alias or _name(args.model)
    with ExitStack() as stack:
        server.serve(
            lambda: stack.enter_context(flags.open_model(args)),
            host=args.host,
            port=args.port,
            shutdown_seconds=args.shutdown_seconds,
            verbose=args.verbose,
            on_ready=lambda url: print(f"serving {name} at {url}", file=sys.stderr, flush=True),
            alias=name,
            api_key=os.environ.get("LLAMACORE_API_KEY") if args.api_key is None else args.api_key,
            cors_origins=args.cors_origin,
            allowed_hosts=args.allowed_host,
            limits=server.Limits(**limits),
            defaults=defaults,
        )


def _name(source: str) -> str:
    """A Hub id as it is, and a path without its folders."""
    path = texts.path(source)
    name = path.name.removesuffix(".gguf") if path.exists() else source
    return name.encode(errors="replace").decode()  # a path may hold bytes that JSON cannot


def _flags(parser: ArgumentParser) -> None:
    flags.add_generating_model(parser)
    flags.add_chat_template(parser)
    flags.add_mmproj(parser)
    parser.add_argument("--lora", metavar="FILE", help="a GGUF LoRA adapter for all generation")
    parser.add_argument(
        "--context-shift", action="store_true", help="when a reply fills the context, forget and go on"
    )

    group = parser.add_argument_group("serving")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    group.add_argument("--port", type=int, default=8080, help="0 takes a free one (8080)")
    group.add_argument("--api-key", metavar="KEY", help="default: LLAMACORE_API_KEY, else none")
    group.add_argument("-a", "--alias", metavar="NAME", help="the model's name in responses")
    for flag, metavar, note in (
        ("--cors-origin", "ORIGIN", "a site whose pages may call the server, or *"),
        ("--allowed-host", "NAME", "a name to answer to beside localhost, or *"),
    ):
        group.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{note}; may be repeated"
        )
    group.add_argument(
        "--shutdown-seconds", type=int, default=600, help="for running replies after SIGTERM (600)"
    )

    group = parser.add_argument_group("limits")
    for limit in dataclasses.fields(server.Limits):
        group.add_argument(
            f"--max-{limit.name.replace('_', '-')}",
            type=int,
            default=limit.default,
            help=f"{limit.metadata['help']} ({limit.metadata.get('default', limit.default)})",
        )


COMMANDS = ((serve, _flags),)

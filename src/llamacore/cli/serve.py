"""`serve`."""

import dataclasses
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from llamacore import LlamacoreError, Lora, Model, Sampler, server
from llamacore.cli import flags, sampling, texts
from llamacore.cli.parser import UsageError

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")
# What suits one model alone. With several, these options and flags are the first one's.
_OWN_OPTIONS = ("lora", "reasoning_budget", "logit_bias")
_OWN_FLAGS = {
    "quantize": None,
    "revision": None,
    "chat_template": None,
    "draft_head": "auto",
    "mmproj": "auto",
}


def serve(args: Namespace) -> None:
    """Serve models over HTTP, with the APIs of OpenAI, Anthropic and llama-server, and a chat page."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise LlamacoreError(f"serve needs {', '.join(missing)}. Run: pip install 'llamacore[server]'")
    limits = {limit.name: getattr(args, f"max_{limit.name}") for limit in dataclasses.fields(server.Limits)}
    sources, defaults = _named_sources(args), _defaults(args)
    is_one = len(sources) == 1
    own = {name: defaults.pop(name) for name in _OWN_OPTIONS if name in defaults and not is_one}
    with ExitStack() as stack:

        def models() -> "Model | dict[str, server.OnDemand]":
            return stack.enter_context(flags.open_model(args)) if is_one else _on_demand(args, sources, own)

        server.serve(
            models,
            host=args.host,
            port=args.port,
            shutdown_seconds=args.shutdown_seconds,
            verbose=args.verbose,
            on_ready=lambda url: print(f"serving {', '.join(sources)} at {url}", file=sys.stderr, flush=True),
            alias=next(iter(sources)) if is_one else None,
            api_key=os.environ.get("LLAMACORE_API_KEY") if args.api_key is None else args.api_key,
            cors_origins=args.cors_origin,
            allowed_hosts=args.allowed_host,
            limits=server.Limits(**limits),
            defaults=defaults,
        )


def _defaults(args: Namespace) -> dict[str, Any]:
    if args.n_predict < -1:
        raise UsageError(f"-n must be a number of tokens or -1, not {args.n_predict}")
    settings = sampling.settings(args)
    Sampler(**settings)  # a wrong one fails before any model loads
    options = {
        "max_tokens": None if args.n_predict == -1 else args.n_predict,
        "ignore_eos": args.ignore_eos or None,
        "overflow": "shift" if args.context_shift else None,
        "reasoning_budget": args.reasoning_budget,
        "lora": None if args.lora is None else Lora(args.lora),
    }
    return settings | {name: value for name, value in options.items() if value is not None}


def _named_sources(args: Namespace) -> dict[str, str]:
    sources = flags.sources(args)
    if args.alias and len(args.alias) != len(sources):
        raise UsageError(
            f"give -a once for each model, in their order: {len(sources)}, not {len(args.alias)}"
        )
    names = [
        alias or _name(each) for alias, each in zip(args.alias or [""] * len(sources), sources, strict=True)
    ]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two models are named {twice[0]}; give each its own name with -a")
    return dict(zip(names, sources, strict=True))


def _name(source: str) -> str:
    """A Hub id as it is, a URL without its host, and a path without its folders."""
    if os.path.exists(path := texts.path(source)):  # noqa: PTH110 - a URL may be too long for Path's
        name = path.name.removesuffix(".gguf")
    else:
        name = re.sub(r"^(https?://)?(www\.)?(hf|huggingface)\.co/|[?#].*", "", source, flags=re.I)
    return name.encode(errors="replace").decode()  # a path may hold bytes that JSON cannot


def _on_demand(args: Namespace, sources: dict[str, str], own: dict[str, Any]) -> "dict[str, server.OnDemand]":
    models: dict[str, server.OnDemand] = {}
    for name, source in sources.items():
        arguments = flags.model_arguments(args, model=source, **(_OWN_FLAGS if models else {}))
        models[name] = server.OnDemand(defaults=None if models else own, **arguments)
    first, *_ = models.values()
    if own and first.task != "generate":
        flag = f"--{next(iter(own)).replace('_', '-')}"
        raise UsageError(f"{flag} is for the first model, which does not generate; name another first")
    if any(model.task == "generate" for model in models.values()):
        for model in models.values():
            if model.task != "generate":  # a chat's size is often more than an encoder takes
                model.arguments["context_size"] = None
    return models


def _flags(parser: ArgumentParser) -> None:
    flags.add_generating_model(parser, repeated=True)
    flags.add_chat_template(parser)
    flags.add_mmproj(parser)
    parser.add_argument("--lora", metavar="FILE", help="a LoRA adapter for all generation")
    parser.add_argument(
        "-n", "--n-predict", "--predict", type=int, default=-1, help="the most tokens, unless a request says"
    )
    parser.add_argument("--ignore-eos", action="store_true", help="never sample a token that ends the text")
    parser.add_argument(
        "--context-shift", action="store_true", help="when a reply fills the context, forget and go on"
    )
    sampling.add_flags(parser)

    group = parser.add_argument_group("serving")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    group.add_argument("--port", type=int, default=8080, help="0 takes a free one (8080)")
    group.add_argument("--api-key", metavar="KEY", help="default: LLAMACORE_API_KEY, else none")
    group.add_argument("-a", "--alias", action="append", metavar="NAME", help="a model's name; once for each")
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

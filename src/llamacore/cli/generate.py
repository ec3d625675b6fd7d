"""`run` and `chat`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from llamacore import Context, Lora, Sampler
from llamacore.cli import flags, sampling, texts
from llamacore.cli.replies import ReplyPrinter, user_turn

_ENDLESS = 2**31 - 1


def run(args: Namespace) -> None:
    """Continue a text."""
    prompt, options = texts.read_prompt(args), _options(args)
    if args.suffix is not None:
        options["suffix"] = texts.unescaped(args, args.suffix)
    model = flags.open_model(args)
    with texts.with_piped_text(prompt) as prompt:
        tokenizer = model.tokenizer
        length = len(tokenizer.encode(prompt, limit=model.context_size))
        if args.n_predict == -2:
            options |= {"max_tokens": max(0, model.context_size - length), "overflow": "stop"}
        if args.keep is None:
            context = Context(model)
        else:  # a BOS is kept as well as N tokens of the text
            bos = tokenizer.encode("").count(tokenizer.bos) if tokenizer.bos is not None else 0
            context = Context(model, keep=length if args.keep == -1 else min(args.keep + bos, length))
        ReplyPrinter(options, timed=True).show(context, prompt)


def chat(args: Namespace) -> None:
    """Converse, or answer once with -p or -f."""
    if args.n_predict == -2:  # a reply ends by itself when it has filled the context
        args.n_predict = -1
    prompt = None if args.prompt is None and args.file is None else texts.read_prompt(args)
    options = _options(args)
    if args.reasoning_budget is not None:
        options["reasoning_budget"] = args.reasoning_budget
    start, markdown = texts.unescaped(args, args.reply_prefix), not args.no_markdown
    markdown = markdown and options["schema"] is None and options["grammar"] is None
    images = list(map(texts.path, args.image))
    for image in images:
        image.stat()  # a missing file is reported before the model is loaded
    model, system = flags.open_model(args), args.system_prompt and texts.unescaped(args, args.system_prompt)
    reply = partial(ReplyPrinter, options, start=start, markdown=markdown)
    if prompt is not None:
        with texts.with_piped_text(prompt) as prompt:
            reply(timed=True).show(model.chat(system), user_turn(prompt, images))
    elif texts.is_terminal(sys.stdin):
        from llamacore.cli.terminal import TerminalChat

        TerminalChat(model, system, reply, images).run(None if args.no_history else _history(args))
    else:
        conversation = model.chat(system)
        for line in filter(str.strip, texts.read_lines("-")):
            reply().show(conversation, user_turn(line.removesuffix("\n"), images))
            images = []


def _history(args: Namespace) -> Path:
    from platformdirs import user_state_path

    default = user_state_path("llamacore", appauthor=False) / "history"
    return default if args.history is None else texts.path(args.history)


def _lora(args: Namespace) -> Lora | None:
    if args.lora_scaled is None:
        return None if args.lora is None else Lora(args.lora)
    path, _, scale = args.lora_scaled.rpartition(":")
    try:
        factor = float(scale)
    except ValueError:
        raise ValueError(f"--lora-scaled takes FILE:SCALE, not {args.lora_scaled!r}") from None
    return Lora(path, factor)


def _options(args: Namespace) -> dict[str, Any]:
    return {
        "sampler": Sampler(**sampling.settings(args)),
        "lora": _lora(args),
        "max_tokens": _ENDLESS if args.n_predict == -1 else args.n_predict,
        "stop": [texts.unescaped(args, text) for text in args.stop],
        "ignore_eos": args.ignore_eos,
        "grammar": args.grammar if args.grammar_file is None else _constraint(args.grammar_file),
        "schema": _schema(args),
    }


def _constraint(file: str) -> str:
    if not (text := texts.read_text(file)).strip():
        raise ValueError(f"{file} is empty, so it cannot constrain the output")
    return text


def _schema(args: Namespace) -> Any:
    text = args.json_schema if args.json_schema_file is None else _constraint(args.json_schema_file)
    try:
        schema = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{args.json_schema_file or 'the schema'} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{args.json_schema_file or 'the schema'} must be a JSON object")
    return None if text is None else schema


def _add_generation(parser: ArgumentParser) -> None:
    flags.add_generating_model(parser)
    parser.add_argument(
        "-n",
        "--n-predict",
        "--predict",
        type=int,
        help="the most tokens; -1 is no limit, -2 fills the context",
    )
    parser.add_argument(
        "-r",
        "--stop",
        "--reverse-prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="end at this text",
    )
    parser.add_argument("--ignore-eos", action="store_true", help="never sample a token that ends the text")
    constraint = parser.add_mutually_exclusive_group()
    constraint.add_argument("-j", "--json-schema", metavar="JSON", help="the output must fit this schema")
    constraint.add_argument("-jf", "--json-schema-file", metavar="FILE", help="the same, from a file")
    constraint.add_argument("--grammar", metavar="TEXT", help="the output must fit this GBNF or Lark grammar")
    constraint.add_argument("--grammar-file", metavar="FILE", help="the same, from a file")
    adapter = parser.add_mutually_exclusive_group()
    adapter.add_argument("--lora", metavar="FILE", help="a LoRA adapter: GGUF or PEFT, local or on the Hub")
    adapter.add_argument("--lora-scaled", metavar="FILE:SCALE", help="the same, with a scale")
    sampling.add_flags(parser)


def _run_flags(parser: ArgumentParser) -> None:
    _add_generation(parser)
    texts.add_prompt(parser)
    parser.add_argument(
        "--suffix", metavar="TEXT", help="fill in the middle, between the prompt and this text"
    )
    parser.add_argument("--keep", type=int, help="the prompt's tokens that a full context keeps; -1 is all")


def _chat_flags(parser: ArgumentParser) -> None:
    _add_generation(parser)
    texts.add_prompt(parser)
    parser.add_argument("-sys", "--system-prompt", "--system", metavar="TEXT", help="the system message")
    parser.add_argument("--reply-prefix", default="", metavar="TEXT", help="each reply continues this text")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="for the first message; may be repeated"
    )
    parser.add_argument(
        "--no-markdown", action="store_true", help="show replies as plain text on a terminal too"
    )
    history = parser.add_mutually_exclusive_group()
    history.add_argument("--history", metavar="FILE", help="where to keep what you type at the terminal")
    history.add_argument("--no-history", action="store_true", help="do not keep it on the disk")
    flags.add_mmproj(parser)
    flags.add_chat_template(parser)


COMMANDS = ((run, _run_flags), (chat, _chat_flags))

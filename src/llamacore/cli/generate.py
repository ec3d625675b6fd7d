"""`run` and `chat`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from llamacore import Chat, Context, ContextOverflowError, Lora, Reasoning, Sampler, Text
from llamacore.cli import flags, sampling, texts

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
        _answer(context, prompt, options, timed=True)


def chat(args: Namespace) -> None:
    """Converse, or answer once with -p or -f."""
    if args.n_predict == -2:  # a reply ends by itself when it has filled the context
        args.n_predict = -1
    prompt = None if args.prompt is None and args.file is None else texts.read_prompt(args)
    options = _options(args)
    if args.reasoning_budget is not None:
        options["reasoning_budget"] = args.reasoning_budget
    start = texts.unescaped(args, args.reply_prefix)
    images = [texts.path(file).read_bytes() for file in args.image]
    conversation = flags.open_model(args).chat(
        args.system_prompt and texts.unescaped(args, args.system_prompt)
    )
    if prompt is not None:
        with texts.with_piped_text(prompt) as prompt:
            _answer(conversation, prompt, options, start, images, timed=True)
    elif sys.stdin is not None and sys.stdin.isatty():
        _converse(conversation, options, start, images)
    else:
        for line in filter(str.strip, texts.read_lines("-")):
            _answer(conversation, line.removesuffix("\n"), options, start, images)


def _converse(conversation: Chat, options: dict[str, Any], start: str, images: list[bytes]) -> None:
    with suppress(ImportError):  # gives input() its line editor, and lines of any length
        import readline  # noqa: F401
    print("Ctrl-C drops a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        print(file=sys.stderr)
        try:
            if (line := input("> ")).strip():
                _answer(conversation, line, options, start, images)
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except (ContextOverflowError, ValueError) as error:
            print(f"llamacore: error: {error}", file=sys.stderr)


def _answer(
    source: Context | Chat,
    prompt: str,
    options: dict[str, Any],
    start: str = "",
    images: list[bytes] | None = None,
    *,
    timed: bool = False,
) -> None:
    """Prints a reply, which begins with `start`, as it is generated, and then notes on standard error.

    The `images` go with the prompt, and the list is emptied once it has been answered.
    """
    parts = [*({"type": "image", "image": image} for image in images or ()), {"type": "text", "text": prompt}]
    turn = [{"role": "user", "content": parts if images else prompt}]
    turn += [{"role": "assistant", "content": start}] if start else []
    with source.stream(
        turn if start or images else prompt, continue_final_message=bool(start), **options
    ) as stream:
        print(start, end="", flush=True)
        reasons = False
        for event in stream.events():
            if isinstance(event, Reasoning):
                reasons = True
                print(event.text, end="", file=sys.stderr, flush=True)
            elif isinstance(event, Text):
                if reasons:
                    reasons = False
                    print("\n", file=sys.stderr, flush=True)
                print(event.text, end="", flush=True)
        print(flush=True)
        result = stream.result
    if images:
        images.clear()
    usage, timings, notes = result.usage, result.timings, []
    if timed:
        notes.append(f"prompt: {usage.prompt_tokens} tokens at {timings.prompt_tokens_per_second:.1f}/s")
        notes.append(f"generated: {usage.completion_tokens} at {timings.generation_tokens_per_second:.1f}/s")
        notes.append(f"seed: {result.seed}")
    if usage.dropped_tokens:
        notes.append(f"the context is full, and {usage.dropped_tokens} old tokens are forgotten")
    if result.finish_reason == "length" and usage.completion_tokens != options["max_tokens"]:
        notes.append("the reply was cut short by the context's size, which -c sets")
    if notes:
        print("; ".join(notes), file=sys.stderr)


def _lora(args: Namespace) -> Lora | None:
    if args.lora_scaled is None:
        return None if args.lora is None else Lora(args.lora)
    path, _, scale = args.lora_scaled.rpartition(":")
    try:
        return Lora(path, float(scale))
    except ValueError:
        raise ValueError(f"--lora-scaled takes FILE:SCALE, not {args.lora_scaled!r}") from None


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
    adapter.add_argument("--lora", metavar="FILE", help="a GGUF LoRA adapter")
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
    flags.add_mmproj(parser)
    flags.add_chat_template(parser)


COMMANDS = ((run, _run_flags), (chat, _chat_flags))

"""`convert` and `quantize`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import llamacore
from llamacore.cli import flags

_MIX_HELP = "Q4_K_M, Q8_0, F16 and so on"


def convert(args: Namespace) -> None:
    """Convert a safetensors checkpoint to a GGUF file."""
    recipe = _recipe(args) | {"mmproj": None if args.no_mmproj else args.mmproj}
    print(llamacore.convert(args.source, args.out, quantize=args.quantize, revision=args.revision, **recipe))


def quantize(args: Namespace) -> None:
    """Write a GGUF model in a smaller mix."""
    if args.mix is None and args.size is None:
        raise ValueError("give a MIX, such as Q4_K_M, or --size")
    recipe = _recipe(args)
    print(llamacore.quantize(args.source, args.out, args.mix, requantize=args.allow_requantize, **recipe))


def _recipe(args: Namespace) -> dict[str, Any]:
    named = {r"^token_embd\.weight$": args.token_embedding_type, r"^output\.weight$": args.output_tensor_type}
    overrides = {pattern: format for pattern, format in named.items() if format is not None}
    for pattern, format in args.tensor_type:
        if pattern in overrides:
            raise ValueError(f"the pattern '{pattern}' is given a type twice")
        overrides[pattern] = format
    given = {name: getattr(args, name) for name in ("size", "calibration", "imatrix")}
    return given | {"overrides": overrides, "threads": flags.threads(args.threads)}


def _override(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern:
        raise ArgumentTypeError(f"expected a pattern and a type, such as attn_v=Q8_0, not {text!r}")
    return pattern, format


def _add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        type=flags.byte_count,
        metavar="BYTES",
        help="in place of a mix: the largest file, such as 4.5G",
    )
    parser.add_argument(
        "--calibration", type=Path, metavar="FILE", help="a text to calibrate on: slower, and loses less"
    )
    parser.add_argument("--imatrix", metavar="FILE", help="importance, from `llamacore imatrix` or llama.cpp")
    parser.add_argument(
        "--tensor-type",
        type=_override,
        action="append",
        default=[],
        metavar="PATTERN=TYPE",
        help="the type of the matrices whose names match; may be repeated",
    )
    parser.add_argument("--output-tensor-type", metavar="TYPE", help="the type of the output matrix")
    parser.add_argument("--token-embedding-type", metavar="TYPE", help="the type of the embeddings")
    flags.add_threads(parser)


def _convert_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a checkpoint folder, or a Hub id")
    parser.add_argument("out", metavar="OUT", help="the GGUF file to write")
    parser.add_argument("--quantize", "--outtype", metavar="MIX", help=f"{_MIX_HELP} (F16)")
    parser.add_argument("--revision", help=flags.REVISION_HELP)
    flags.add_mmproj(parser, "where to write the image encoder; default: mmproj-OUT")
    _add_recipe(parser)


def _quantize_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a GGUF file in F32, F16 or BF16")
    parser.add_argument("out", metavar="OUT", help="the GGUF file to write")
    parser.add_argument("mix", nargs="?", metavar="MIX", help=_MIX_HELP)
    parser.add_argument(
        "--allow-requantize", action="store_true", help="take a file that is already quantized"
    )
    _add_recipe(parser)


COMMANDS = ((convert, _convert_flags), (quantize, _quantize_flags))

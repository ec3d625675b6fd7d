"""`imatrix` and `perplexity`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import llamacore
from llamacore.cli import flags, texts


def imatrix(args: Namespace) -> None:
    """Collect the importance of a model's weights from a text, for `quantize --imatrix`."""
    text = _text(args)
    print(llamacore.imatrix(flags.open_model(args), text, args.output, **_chunking(args)))


def perplexity(args: Namespace) -> None:
    """Measure how well a model predicts a text, and how far it is from a reference."""
    if args.reference is None and args.reference_quantize is not None:
        raise ValueError("--reference-quantize needs --reference")
    text, model, reference = _text(args), flags.open_model(args), None
    if args.reference is not None:
        reference = flags.open_model(
            args, model=args.reference, quantize=args.reference_quantize, revision=None
        )
    print(llamacore.perplexity(model, text, reference=reference, **_chunking(args)))


def _text(args: Namespace) -> str | Path:
    if args.file == "-":
        return texts.read_text("-")
    path = texts.path(args.file)
    path.stat()  # a wrong name should not cost loading a model
    return path


def _chunking(args: Namespace) -> dict[str, Any]:
    return {"context": args.ctx_size, "chunks": None if args.chunks == -1 else args.chunks}


def _add_text(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-f", "--file", required=True, help=texts.FILE_HELP)
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk (512)")
    parser.add_argument("--chunks", type=int, default=-1, help="the most chunks; -1 is all")


def _imatrix_flags(parser: ArgumentParser) -> None:
    _add_text(parser)
    parser.add_argument(
        "-o",
        "--output",
        "--output-file",
        default="imatrix.gguf",
        metavar="FILE",
        help="default: imatrix.gguf",
    )


def _perplexity_flags(parser: ArgumentParser) -> None:
    _add_text(parser)
    parser.add_argument("--reference", metavar="MODEL", help="also measure the KL divergence from this model")
    parser.add_argument(
        "--reference-quantize", metavar="MIX", help="what a reference checkpoint is converted to (Q8_0)"
    )


COMMANDS = ((imatrix, _imatrix_flags), (perplexity, _perplexity_flags))

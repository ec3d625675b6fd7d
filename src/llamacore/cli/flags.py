"""Flags that several commands share. They mean what they mean in llama.cpp."""

import re
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from fractions import Fraction
from typing import Any

from llamacore import Model

SOURCE_HELP = "a GGUF file, a checkpoint folder, or a Hub id"
REVISION_HELP = "a branch, tag or commit on the Hub"

_ALL_LAYERS = 999


def add_loading(parser: ArgumentParser) -> None:
    """How a model is loaded, apart from the sizes that `bench` takes lists of."""
    group = parser.add_argument_group("loading")
    group.add_argument("--quantize", metavar="MIX", help="what a checkpoint is converted to (Q8_0)")
    group.add_argument("--revision", help=REVISION_HELP)
    group.add_argument(
        "-dev", "--device", default="auto", help="auto, cpu, cuda[:N], metal[:N] or opencl[:N]"
    )
    group.add_argument(
        "-ngl", "--n-gpu-layers", "--gpu-layers", type=gpu_layers, metavar="N", help="layers on a GPU"
    )
    group.add_argument("--gpu-bytes", type=byte_count, metavar="N", help="the GPU memory to use, such as 8G")
    group.add_argument("-cmoe", "--cpu-moe", action="store_true", help="keep all routed experts on the CPU")
    group.add_argument(
        "-ncmoe",
        "--n-cpu-moe",
        type=int,
        default=0,
        metavar="N",
        help="keep those of the first N layers there",
    )
    group.add_argument("--mlock", action="store_true", help="lock the weights in memory")
    group.add_argument(
        "--weights",
        choices=["auto", "packed", "mapped"],
        default="auto",
        help="a private copy, or the file's pages",
    )
    group.add_argument(
        "--no-mmap", dest="weights", nargs=0, const="packed", help="the same as --weights packed"
    )
    for letter, what in (("k", "keys"), ("v", "values")):
        names = f"-ct{letter}", f"--cache-type-{letter}"
        group.add_argument(*names, default="f16", metavar="TYPE", help=f"the type of cached {what} (f16)")
    group.add_argument(
        "-fa", "--flash-attn", nargs="?", choices=["on", "off", "auto", "0", "1"], help="it is always on"
    )


def add_threads(parser: ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=int, default=-1, help="default: the physical cores")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", required=True, help=SOURCE_HELP)
    add_threads(parser)
    parser.add_argument("-b", "--batch-size", type=int, help="the most tokens in one step")
    add_loading(parser)


def add_generating_model(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-c", "--ctx-size", dest="context_size", type=int, help="default: the trained length")
    head = parser.add_mutually_exclusive_group()
    head.add_argument("--draft-head", default="auto", metavar="FILE", help="default: the model's own, if any")
    head.add_argument("--no-draft-head", action="store_true", help="load no draft head")


def add_mmproj(parser: ArgumentParser, note: str = "the image encoder; default: the model's own") -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--mmproj", default="auto", metavar="FILE", help=note)
    group.add_argument("--no-mmproj", action="store_true", help="leave the image encoder out")


def add_chat_template(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--chat-template", metavar="JINJA", help="a template in place of the file's, or chatml"
    )
    parser.add_argument(
        "--reasoning-budget", type=_budget, metavar="N", help="the most tokens of reasoning; -1 is no limit"
    )


def open_model(args: Namespace, **overrides: Any) -> Model:
    if args.flash_attn in ("off", "0"):
        warnings.warn("flash attention cannot be switched off, and stays on", stacklevel=1)
    given = vars(args) | overrides
    return Model(
        given["model"],
        quantize=given["quantize"],
        revision=given["revision"],
        device=args.device,
        gpu_layers=args.n_gpu_layers,
        gpu_bytes=args.gpu_bytes,
        cpu_moe=args.cpu_moe or args.n_cpu_moe,
        threads=threads(given["threads"]),
        weights=args.weights,
        mlock=args.mlock,
        context_size=given.get("context_size") or None,
        cache_type=(args.cache_type_k, args.cache_type_v),
        batch_size=given["batch_size"],
        chat_template=given.get("chat_template"),
        draft_head=None if given.get("no_draft_head") else given.get("draft_head"),
        mmproj=None if given.get("no_mmproj") else given.get("mmproj"),
    )


def threads(count: int) -> int | None:
    return count if count > 0 else None


def byte_count(text: str) -> int:
    """8000000000, 8G or 8GB; or 8GiB for powers of 1024."""
    if not (match := re.fullmatch(r"([0-9]+\.?[0-9]*) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise ArgumentTypeError(f"{text!r} is not a number of bytes, such as 8000000000, 8G or 7.5GiB")
    unit: int = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return int(Fraction(match[1]) * unit)


def _budget(text: str) -> int | None:
    if not re.fullmatch("-1|[0-9]+", text):
        raise ArgumentTypeError(f"{text!r} is neither a number of tokens nor -1")
    return None if text == "-1" else int(text)


def gpu_layers(text: str) -> int | None:
    return None if text in ("auto", "-1") else _ALL_LAYERS if text == "all" else int(text)

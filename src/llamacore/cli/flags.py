"""Flags that several commands share. They mean what they mean in llama.cpp."""

import re
import warnings
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from fractions import Fraction
from pathlib import Path
from typing import Any

from llamacore import Model
from llamacore.cli.parser import UsageError

SOURCE_HELP = "a GGUF file, a folder, or a Hub id or URL"
HUB_FLAGS = ("-hf", "-hfr", "--hf-repo")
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


def add_source(parser: ArgumentParser, *, repeated: bool = False) -> None:
    """The ways to name a model, which `sources` reads."""
    each: dict[str, Any] = {"action": "append"} if repeated else {}
    first: dict[str, Any] = {"action": "extend", "nargs": "*"} if repeated else {"nargs": "?"}
    parser.add_argument("model", **first, default=SUPPRESS, metavar="MODEL", help=SOURCE_HELP)
    parser.add_argument("-m", "--model", **each, help="the same" + "; may be repeated" * repeated)
    parser.add_argument(
        *HUB_FLAGS, **each, dest="model", type=hub_id, metavar="ORG/REPO[:MIX]", help="a model on the Hub"
    )
    parser.add_argument("-hff", "--hf-file", metavar="FILE", help="the GGUF file in that repository")


def sources(args: Namespace) -> list[str]:
    """The models in the order given. There is at least one."""
    named: list[str] = [args.model] if isinstance(args.model, str) else args.model
    if not named:
        raise UsageError("name a model: as the first argument, with -m or with -hf")
    if args.hf_file is None:
        return named
    if len(named) > 1:
        raise UsageError("-hff goes with one model; for several, write each as ORG/REPO/FILE.gguf")
    return [f"{named[0]}/{args.hf_file}"]


def add_model(parser: ArgumentParser, *, repeated: bool = False) -> None:
    add_source(parser, repeated=repeated)
    add_threads(parser)
    parser.add_argument("-b", "--batch-size", type=int, help="the most tokens in one step")
    add_loading(parser)


def add_generating_model(parser: ArgumentParser, *, repeated: bool = False) -> None:
    add_model(parser, repeated=repeated)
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
    return Model(**model_arguments(args, **overrides))


def model_arguments(args: Namespace, **overrides: Any) -> dict[str, Any]:
    """The keywords for `Model`. The `overrides` stand in for flags."""
    if args.flash_attn in ("off", "0"):
        warnings.warn("flash attention cannot be switched off, and stays on", stacklevel=1)
    given = vars(args) | overrides
    return {
        "source": overrides["model"] if "model" in overrides else sources(args)[0],
        "quantize": given["quantize"],
        "revision": given["revision"],
        "device": args.device,
        "gpu_layers": args.n_gpu_layers,
        "gpu_bytes": args.gpu_bytes,
        "cpu_moe": args.cpu_moe or args.n_cpu_moe,
        "threads": threads(given["threads"]),
        "weights": args.weights,
        "mlock": args.mlock,
        "context_size": given.get("context_size") or None,
        "cache_type": (args.cache_type_k, args.cache_type_v),
        "batch_size": given["batch_size"],
        "chat_template": given.get("chat_template"),
        "draft_head": None if given.get("no_draft_head") else given.get("draft_head"),
        "mmproj": None if given.get("no_mmproj") else given.get("mmproj"),
    }


def hub_id(text: str) -> str:
    """With the Hub's name before it, where it would otherwise be taken as a path."""
    return f"hf.co/{text}" if Path(text.partition("/")[0]).exists() else text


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

"""llama.cpp's sampling flags."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from llamacore import Sampler
from llamacore.cli import texts

_SAMPLER_FLAGS = {
    "temperature": (["--temp", "--temperature"], float, "0 is greedy"),
    "top_k": (["--top-k"], int, "0 is off"),
    "top_p": (["--top-p"], float, "1 is off"),
    "min_p": (["--min-p"], float, "0 is off"),
    "typical_p": (["--typical", "--typical-p"], float, "1 is off"),
    "repeat_penalty": (["--repeat-penalty"], float, "1 is off"),
    "repeat_last_n": (["--repeat-last-n"], int, "the tokens that penalties see; -1 is all"),
    "presence_penalty": (["--presence-penalty"], float, "0 is off"),
    "frequency_penalty": (["--frequency-penalty"], float, "0 is off"),
    "mirostat": (["--mirostat"], int, "0 is off; version 1 or 2 replaces top-k and the other filters"),
    "mirostat_tau": (["--mirostat-ent"], float, "Mirostat's target surprise, in bits"),
    "mirostat_eta": (["--mirostat-lr"], float, "Mirostat's learning rate"),
    "xtc_probability": (["--xtc-probability"], float, "0 is off"),
    "xtc_threshold": (["--xtc-threshold"], float, "the probability that makes a token a top choice"),
    "dry_multiplier": (["--dry-multiplier"], float, "0 is off"),
    "dry_base": (["--dry-base"], float, "the penalty's growth with each repeated token"),
    "dry_allowed_length": (["--dry-allowed-length"], int, "the longest repetition without a penalty"),
    "dry_penalty_last_n": (["--dry-penalty-last-n"], int, "the tokens that DRY sees; -1 is all"),
}


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "The defaults are the model's recommendations, else these.")
    for name, (names, kind, note) in _SAMPLER_FLAGS.items():
        group.add_argument(*names, dest=name, type=kind, help=f"{getattr(Sampler, name):g}; {note}")
    group.add_argument(
        "--dry-sequence-breaker",
        action="append",
        metavar="TEXT",
        help=f"{' '.join(map(repr, Sampler.dry_sequence_breakers))}; repeat it for several, or give none",
    )
    group.add_argument(
        "-l",
        "--logit-bias",
        type=_bias,
        action="append",
        default=[],
        metavar="ID+BIAS",
        help="as in 198+1.5 or 198-inf",
    )
    group.add_argument("-s", "--seed", type=int, default=-1, help="-1 is random")


def settings(args: Namespace) -> dict[str, Any]:
    """The fields of a `Sampler` that the flags give."""
    fields = {name: getattr(args, name) for name in _SAMPLER_FLAGS if getattr(args, name) is not None}
    for name in fields.keys() & {"temperature", "top_k"}:  # llama.cpp takes negative values for off
        fields[name] = max(fields[name], 0)
    if breakers := args.dry_sequence_breaker:
        if "none" in breakers and len(breakers) > 1:
            raise ValueError("--dry-sequence-breaker none cannot be combined with other breakers")
        fields["dry_sequence_breakers"] = [texts.unescaped(args, text) for text in breakers if text != "none"]
    biases: dict[int, float] = {}
    for token, bias in args.logit_bias:
        biases[token] = biases.get(token, 0) + bias
    if biases:
        fields["logit_bias"] = biases
    if args.seed != -1:
        fields["seed"] = args.seed
    return fields


def _bias(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*))", text)
    if not match:
        raise ArgumentTypeError(f"expected a token id and a signed bias, such as 15043-inf, not {text!r}")
    return int(match[1]), float(match[2])

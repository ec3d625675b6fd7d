"""`bench`."""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import llamacore
from llamacore.cli import flags, texts
from llamacore.cli.parser import UsageError

Row = dict[str, Any]

_COLUMNS = ("model", "size", "device", "threads", "batch", "test", "t/s", "GB/s", "GMAC/s")
_WIDTHS = (24, 10, 9, 7, 5, 15, 17, 6, 6)


def bench(args: Namespace) -> None:
    """Measure tokens per second on prompts (pp) and in generation (tg). Values may be lists: -p 8,512."""
    if not args.model:
        raise UsageError("name a model with -m or -hf")
    if args.repetitions < 1:
        raise ValueError(f"-r must be at least 1, not {args.repetitions}")
    if args.profile and args.output == "csv":
        raise ValueError("--profile needs -o md or -o json")
    if 0 in (args.parallel or ()):
        raise ValueError("-np must be at least 1")
    prompts, steps = args.n_prompt or [512], args.n_gen or [128]
    if args.parallel and not any(steps):
        raise ValueError("-np applies only to generation, and -n is 0")
    tests = [{"prompt": count} for count in prompts if count]
    tests += [{"generate": count, "parallel": n} for count in steps if count for n in args.parallel or [1]]
    if not tests:
        raise ValueError("-p and -n are both 0, so there is nothing to measure")
    _WRITERS[args.output](_rows(args, tests))


def _rows(args: Namespace, tests: list[Row]) -> Iterator[Row]:
    for source, threads, batch in product(args.model, args.threads or [0], args.batch_size or [None]):
        with flags.open_model(args, model=source, threads=threads, batch_size=batch) as model:
            for depth, test in product(args.n_depth or [0], tests):
                yield llamacore.bench(
                    model, **test, depth=depth, repetitions=args.repetitions, profile=args.profile
                )


def _write_markdown(rows: Iterable[Row]) -> None:
    def line(cells: Iterable[object]) -> None:
        padded = (f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)

    done: list[Row] = []
    for row in rows:
        if not done:
            line(_COLUMNS)
            line("-" * (width - 1) + ":" for width in _WIDTHS)
        done.append(row)
        name, size = Path(row["model_filename"]).stem, f"{row['model_size'] / 2**20:.0f} MiB"
        rate = f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
        speeds = f"{row['gb_per_s']:.1f}", f"{row['gmac_per_s']:.1f}"
        device = row["backends"] + (f" {row['n_gpu_layers']}" if row["n_gpu_layers"] else "")
        line([name, size, device, row["n_threads"], row["n_batch"], row["test"], rate, *speeds])
    for row in done:
        if "profile_ns" in row:
            title = f"{Path(row['model_filename']).stem} {row['test']}, {row['n_threads']} threads"
            print(f"\n| {title:44} |        ms | share |\n| {'-' * 44} | --------: | ----: |")
            for name, nanoseconds in row["profile_ns"].items():
                print(f"| {name:44} | {nanoseconds / 1e6:9.2f} | {nanoseconds / row['avg_ns']:5.1%} |")


def _write_json(rows: Iterable[Row]) -> None:
    print(json.dumps(list(rows), indent=2))


def _write_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for index, row in enumerate(rows):
        flat = {key: value for key, value in row.items() if not isinstance(value, list)}
        if index == 0:
            writer.writerow(flat)
        writer.writerow(flat.values())
        sys.stdout.flush()


_WRITERS = {"md": _write_markdown, "json": _write_json, "csv": _write_csv}


def counts(text: str) -> list[int]:
    values = [int(part) for part in text.split(",")]
    if min(values) < 0:
        raise ValueError(text)
    return values


def sources(text: str) -> list[str]:
    """A list, unless its commas are part of a path."""
    with suppress(OSError):  # a list may be longer than any name
        if "," in text and texts.path(text).exists():
            return [text]
    return text.split(",")


def _flags(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", action="extend", type=sources, help=flags.SOURCE_HELP)
    parser.add_argument(
        *flags.HUB_FLAGS, dest="model", action="append", type=flags.hub_id, help="a model on the Hub"
    )
    for names, note in (
        (("-p", "--n-prompt"), "tokens in a prompt (512)"),
        (("-n", "--n-gen"), "tokens generated one by one (128)"),
        (("-d", "--n-depth"), "untimed tokens before either (0)"),
        (("-np", "--parallel"), "sequences that generate together (1)"),
        (("-t", "--threads"), "default: the physical cores"),
        (("-b", "--batch-size"), "the most tokens in one step"),
    ):
        parser.add_argument(*names, action="extend", type=counts, metavar="N", help=note)
    parser.add_argument("-r", "--repetitions", type=int, default=5, help="timed runs (5)")
    parser.add_argument("-o", "--output", choices=list(_WRITERS), default="md")
    parser.add_argument("--profile", action="store_true", help="show the time by operation")
    flags.add_loading(parser)


COMMANDS = ((bench, _flags),)

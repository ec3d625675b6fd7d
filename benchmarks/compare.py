"""Run llamacore and llama.cpp in turn on the same files, and print the ratios of their speeds.

    python benchmarks/compare.py                           the headline rows
    python benchmarks/compare.py 1.7B-Q8_0:pp64,tg16@1024  any others

Needs the `compare` extra, and idle cores.
"""

import argparse
import re
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np
from files import model_file
from limits import Limits
from peer import PeerModel, PeerTrial

import llamacore
from llamacore.measure.bench import Trial, Workload, demands

HEADLINE = ["1.7B-Q4_K_M:pp512,tg32", "1.7B-Q4_0:pp512,tg32"]
ALL = [
    "1.7B-Q4_K_M:pp512,tg32,tg8x16",
    *(f"smol-1.7B-{mix}:pp512" for mix in ("Q4_0", "Q8_0", "Q5_K_M", "Q6_K", "F16")),
    *(f"smol-1.7B-{format}:tg32" for format in ("IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S")),
    "135M-Q8_0:tg128",
    "qwen3-1.7B-Q4_K_M:pp256@8192,tg32@8192",
    "qwen35-2B-Q4_K_M:pp512@8192,tg32@8192",
]


class Result(NamedTuple):
    """Medians over the rounds."""

    ours: float
    peer: float
    ratio: float
    rounds: int
    share: float  # of the limit that binds
    limit: str


class BlankTrial(Trial):
    """Its context starts with a cache of zeros. That is as slow to attend to, and saves minutes at depth."""

    def __init__(self, model: llamacore.Model, work: Workload) -> None:
        super().__init__(model, replace(work, depth=0))
        if not work.depth:
            return
        self._start = llamacore.Context(model, size=work.depth + work.tokens)
        state = self._start._state
        state.tokens = self._random_tokens(work.depth)
        state.seek(state.tokens, work.depth)
        state.sequence.restore(work.depth, (0, 0))
        core, sequence = state.engine.core, state.sequence
        for table, (size, *_) in enumerate(sequence.page_tables):
            core.write_positions(sequence, table, 0, work.depth, np.zeros(size * work.depth, np.uint8))
        core.write_state(sequence, np.zeros(sequence.state_bytes, np.uint8))


def workload(text: str) -> Workload:
    match = re.fullmatch(r"(pp|tg)(\d+)(?:@(\d+))?|tg(\d+)x(\d+)", text)
    if not match:
        raise SystemExit(f"expected work such as pp512, tg32@2048 or tg32x16, not {text!r}")
    if match[4]:
        return Workload(steps=int(match[4]), sequences=int(match[5]))
    return Workload(**{"prompt" if match[1] == "pp" else "steps": int(match[2])}, depth=int(match[3] or 0))


def add_race_flags(parser: argparse.ArgumentParser, seconds: float) -> None:
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=3, help="at least this many")
    parser.add_argument(
        "-s", "--seconds", type=float, default=seconds, help="short work repeats for this long"
    )


def race(
    model: llamacore.Model, peer: PeerModel, work: Workload, limits: Limits, args: argparse.Namespace
) -> Result:
    """Against the better of llama.cpp's two attention paths. The limits are taken anew in each round."""
    mix = model.path.stem.rpartition("-")[2]
    with ExitStack() as stack:
        paths = [
            stack.enter_context(closing(PeerTrial(peer, work, model.threads, flash)))
            for flash in (False, True)
        ]
        ours = BlankTrial(model, work)
        seconds: dict[Trial | PeerTrial, list[float]] = {paths[0]: [], ours: [], paths[1]: []}
        bandwidths, peaks = [], []
        deadline = time.monotonic() + args.seconds
        while len(peaks) < args.rounds or time.monotonic() < deadline:
            for trial, samples in seconds.items():
                time.sleep(0.05)  # for the other side's threads to stop spinning
                samples.append(trial.seconds())
                if trial is ours:
                    bandwidths.append(limits.bytes_per_second())
                    peaks.append(limits.multiply_adds_per_second(mix))
            if len(peaks) == 1:  # a path that is far behind need not run again
                fastest = min(seconds[path][0] for path in paths)
                paths = [path for path in paths if seconds[path][0] < 1.15 * fastest]
                seconds = {trial: each for trial, each in seconds.items() if trial is ours or trial in paths}
    best = min((seconds[path] for path in paths), key=median)
    read, multiply_adds = demands(model, work)
    floor, limit = max(
        (read / median(bandwidths), f"{median(bandwidths) / 1e9:.0f} GB/s"),
        (multiply_adds / median(peaks), f"{median(peaks) / 1e9:.0f} GMAC/s"),
    )
    tokens, time_taken = work.tokens, median(seconds[ours])
    ratio = median(theirs / mine for theirs, mine in zip(best, seconds[ours], strict=True))
    return Result(tokens / time_taken, tokens / median(best), ratio, len(best), floor / time_taken, limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="MODEL:WORK,...")
    parser.add_argument("--all", action="store_true", help="the usual rows of docs/performance.md")
    parser.add_argument("--weights", choices=["auto", "packed", "mapped"], default="auto", help="llamacore's")
    add_race_flags(parser, seconds=25)
    args = parser.parse_args()

    limits = Limits(args.threads)
    print("| model | work | llamacore | llama.cpp | ratio | rounds | share of the limit |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for row in ALL if args.all else args.rows or HEADLINE:
        name, _, works = row.partition(":")
        path = model_file(name)
        with (
            llamacore.Model(path, threads=args.threads, weights=args.weights) as model,
            closing(PeerModel(path)) as peer,
        ):
            for work in map(workload, works.split(",")):
                r = race(model, peer, work, limits, args)
                cells = (
                    f"{r.ours:.1f} | {r.peer:.1f} | {r.ratio:.2f} | {r.rounds} | {r.share:.0%} of {r.limit}"
                )
                print(f"| {name} | {work} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

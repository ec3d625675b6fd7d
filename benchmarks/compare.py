"""Run llamacore and llama.cpp in turn on the same files, and print the ratios of their speeds.

    python benchmarks/compare.py                    the headline rows
    python benchmarks/compare.py --all              every row of docs/performance.md
    python benchmarks/compare.py 1.7B-Q8_0:pp64,tg16@1024

Needs the `compare` extra, and idle cores.
"""

import argparse
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

from files import model_file
from peer import PeerModel, PeerTrial

import llamacore
from llamacore.measure.bench import Trial, Workload

HEADLINE = ["1.7B-Q4_K_M:pp512,tg32", "1.7B-Q4_0:pp512,tg32"]
ALL = [
    "1.7B-Q4_K_M:pp512,pp8,tg32,tg32@2048",
    *(f"1.7B-{mix}:pp512,tg32" for mix in ("Q4_0", "Q8_0", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "F16")),
    "135M-Q8_0:tg128",
    "7B-Q4_0:pp128,tg16",
]


class Result(NamedTuple):
    ours: float
    peer: float
    ratio: float


def workload(text: str) -> Workload:
    match = re.fullmatch(r"(pp|tg)(\d+)(?:@(\d+))?", text)
    if not match:
        raise SystemExit(f"expected work such as pp512 or tg32@2048, not {text!r}")
    return Workload(**{"prompt" if match[1] == "pp" else "steps": int(match[2])}, depth=int(match[3] or 0))


def race(model: llamacore.Model, peer: PeerModel, work: Workload, rounds: int, seconds: float) -> Result:
    """The medians over the rounds, against the better of llama.cpp's attention paths."""
    with ExitStack() as stack:
        plain, flash = (
            stack.enter_context(closing(PeerTrial(peer, work, model.threads, f))) for f in (False, True)
        )
        rates: dict[Trial | PeerTrial, list[float]] = {plain: [], (ours := Trial(model, work)): [], flash: []}
        deadline = time.monotonic() + seconds
        while len(rates[ours]) < rounds or time.monotonic() < deadline:
            for trial, samples in rates.items():
                time.sleep(0.05)  # for the other side's threads to stop spinning
                samples.append((work.prompt + work.steps) / trial.seconds())
    best = max(rates[plain], rates[flash], key=statistics.median)
    ratios = [a / b for a, b in zip(rates[ours], best, strict=True)]
    return Result(*map(statistics.median, (rates[ours], best, ratios)))


def results(
    rows: list[str], args: argparse.Namespace
) -> Iterator[tuple[str, llamacore.Model, Workload, Result]]:
    for name, _, works in (row.partition(":") for row in rows):
        path = model_file(name)
        with llamacore.Model(path, threads=args.threads) as model, closing(PeerModel(path)) as peer:
            for work in map(workload, works.split(",")):
                yield name, model, work, race(model, peer, work, args.rounds, args.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="MODEL:WORK,...")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=3, help="at least this many")
    parser.add_argument("-s", "--seconds", type=float, default=30, help="short work repeats for this long")
    args = parser.parse_args()

    print("| model | work | llamacore | llama.cpp | ratio |\n| --- | --- | --: | --: | --: |")
    for name, _, work, result in results(ALL if args.all else args.rows or HEADLINE, args):
        print(f"| {name} | {work} | {result.ours:.1f} | {result.peer:.1f} | {result.ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()

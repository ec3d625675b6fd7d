"""How speed holds up with long prompts, streaming, too many threads and a busy neighbour, on two cores."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

from files import model_file

import llamacore
from llamacore.measure.bench import Trial, Workload

Seconds = Callable[[], float]


def kept(label: str, base: Seconds, other: Seconds, rounds: int, work: float = 1) -> None:
    """Print the median share of `base`'s rate that `other` keeps, doing `work` times as much."""
    print(f"| {label} | {median(work * base() / other() for _ in range(rounds)):.0%} |", flush=True)


def streamed(model: llamacore.Model, tokens: int) -> float:
    start = time.perf_counter()
    for _ in model.stream([1], max_tokens=tokens, ignore_eos=True):
        pass
    return time.perf_counter() - start


def beside_a_busy_process(seconds: Seconds) -> float:
    with subprocess.Popen(
        [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            busy.stdout.readline()
            return seconds()
        finally:
            busy.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-r", "--rounds", type=int, default=3, help="for the longest work; short work gets more"
    )
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    print("| case | rate kept |\n| --- | --: |")
    for name, work, repeats in (
        ("135M-Q8_0", Workload(steps=64), 3),
        ("1.7B-Q4_K_M", Workload(steps=16), 2),
        ("1.7B-Q4_K_M", Workload(prompt=64), 2),
    ):
        two, four = (Trial(llamacore.Model(model_file(name), threads=n), work).seconds for n in (2, 4))
        kept(f"{name} {work}, four threads", two, four, repeats * rounds)
        kept(
            f"{name} {work}, beside a busy process",
            two,
            lambda run=two: beside_a_busy_process(run),
            repeats * rounds,
        )

    small = llamacore.Model(model_file("135M-Q8_0"), threads=2)
    kept(
        "135M-Q8_0, `stream` against `eval`",
        Trial(small, Workload(steps=64)).seconds,
        lambda: streamed(small, 64),
        7 * rounds,
    )

    large = llamacore.Model(model_file("1.7B-Q4_K_M"), threads=2)
    short, long = (Trial(large, Workload(prompt=n)).seconds for n in (512, 2048))
    kept("1.7B-Q4_K_M, pp2048 against pp512", short, long, rounds, work=4)

    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    print(f"\nIdle models used {1000 * (time.process_time() - before):.1f} ms of processor time in 2 s.")


if __name__ == "__main__":
    main()

"""The speed of each weight format beside llama.cpp's, and the error of the IQ4 quantizers.

    python benchmarks/formats.py speed [FORMAT ...]   SmolLM2-1.7B's shape, with random blocks of one format
    python benchmarks/formats.py error                a sample of the real model's rows

`LLAMACORE_ISA=avx2` times other kernels than the processor's best. Needs the `compare` extra, and idle cores.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from compare import add_race_flags, race, workload
from files import FOLDER, model_file
from limits import Limits
from peer import PeerModel
from shapes import write_random

import llamacore
from llamacore import _core, kernels

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from blocks import decode, peer_encode

FORMATS = [
    *("IQ4_XS", "IQ4_NL", "MXFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
    *("TQ2_0", "TQ1_0", "Q2_0", "Q1_0"),
]


def speed(args: argparse.Namespace) -> None:
    works, limits = [workload(text) for text in args.work.split(",")], Limits(args.threads)
    print("| format | MB |", " ".join(f"{work} | llama.cpp | ratio |" for work in works))
    print("| --- | --: |" + " --: |" * 3 * len(works))
    FOLDER.mkdir(parents=True, exist_ok=True)
    for format in args.formats or FORMATS:
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            path = Path(folder) / f"random-{format}.gguf"
            write_random(path, "smol-1.7B", format, pure=True)
            with llamacore.Model(path, threads=args.threads) as model, closing(PeerModel(path)) as peer:
                results = [race(model, peer, work, limits, args) for work in works]
            cells = " | ".join(f"{r.ours:.1f} | {r.peer:.1f} | {r.ratio:.2f}" for r in results)
            print(f"| {format} | {path.stat().st_size / 1e6:.0f} | {cells} |", flush=True)


def error(args: argparse.Namespace) -> None:
    """Both sides get the same importance, which is log-normal."""
    tensors = _core.Gguf(os.fsencode(model_file("1.7B-F16"))).tensors
    samples = [decode(tensor.read(0, 32), "F16") for tensor in tensors if len(tensor.shape) == 2]
    print("| format | importance | squared error, ours over llama.cpp's | worst matrix | time, likewise |")
    print("| --- | --- | --: | --: | --: |")
    for format in args.formats or ["IQ4_NL", "IQ4_XS"]:
        for weighted in (False, True):
            rng, errors, seconds = np.random.default_rng(0), [], np.zeros(2)
            for x in samples:
                importance = np.float32(rng.lognormal(0, 1, x.shape[1])) if weighted else None
                start = time.perf_counter()
                ours = kernels.quantize(x, format, importance=importance, threads=1)
                middle = time.perf_counter()
                theirs = peer_encode(x, format, importance)
                seconds += middle - start, time.perf_counter() - middle
                errors.append(
                    [
                        np.average(((decode(raw, format) - x) ** 2).sum(0), weights=importance)
                        for raw in (ours, theirs)
                    ]
                )
            ratios = np.divide(*np.transpose(errors))
            cells = f"{ratios.mean():.3f} | {ratios.max():.3f} | {seconds[0] / seconds[1]:.2f}"
            print(f"| {format} | {'yes' if weighted else 'no'} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "error"])
    parser.add_argument("formats", nargs="*", metavar="FORMAT")
    parser.add_argument("-w", "--work", default="pp512,tg32")
    add_race_flags(parser, seconds=10)
    args = parser.parse_args()
    (speed if args.what == "speed" else error)(args)


if __name__ == "__main__":
    main()

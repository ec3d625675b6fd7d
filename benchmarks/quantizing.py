"""The size, quality and speed of the files that llamacore makes, by default from SmolLM2-1.7B.

    python benchmarks/quantizing.py mixes TEXT        the usual mixes, scored by llamacore
    python benchmarks/quantizing.py peer TEXT         our files and llama.cpp's, both scored by llama.cpp
    python benchmarks/quantizing.py calibrated TEXT   the same with a calibration, and a plot of KL by size
    python benchmarks/quantizing.py estimate TEXT     our files with estimated importance, and with none
    python benchmarks/quantizing.py speed             the time and memory of making a file

Scoring takes the start of TEXT, and calibration takes chunks from its last 100,000 characters. The middle
three need llama.cpp's library and programs. They keep their files and scores, and go on from those.
"""

import argparse
import os
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
from files import FOLDER, checkpoint_of, model_file, peer_quantize
from footprint import run
from peer import PeerModel

import llamacore
from llamacore.measure.bench import Trial, Workload
from llamacore.measure.chunks import cut, logits_from
from llamacore.quantizing.text import Text
from llamacore.quantizing.varied import VARIED

MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K"]
# Each with whether it gets an imatrix.
RIVALS = [("Q4_0", False), ("Q4_K_M", False), ("Q3_K_M", True), ("IQ4_XS", False), ("IQ4_XS", True)]
CALIBRATED = ["Q4_K_M", "Q3_K_M", "Q4_0", "size-Q3_K_M"]  # the last has the size of llama.cpp's Q3_K_M
CONTEXT = 512
CODE = [
    "argparse.py",
    "json/decoder.py",
    "heapq.py",
    "statistics.py",
    "asyncio/queues.py",
    "tarfile.py",
    "csv.py",
]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(reference: Iterable[np.ndarray], logits: Iterable[np.ndarray]) -> tuple[np.ndarray, float]:
    """The KL divergence at each position, and the share of positions with the same top token."""
    kl, same = [], []
    for p, q in zip(reference, map(log_softmax, logits), strict=True):
        kl.append((np.exp(p) * (p > -16) * (p - q)).sum(-1))
        same.append(p.argmax(-1) == q.argmax(-1))
    return np.concatenate(kl), float(np.mean(same))


def mean_and_error(values: np.ndarray) -> str:
    return f"{values.mean():.4f} ± {values.std() / len(values) ** 0.5:.4f}"


def our_logits(model: llamacore.Model, chunks: list[list[int]]) -> Iterator[np.ndarray]:
    return (np.concatenate(list(logits_from(model, chunk[:-1], CONTEXT // 2))) for chunk in chunks)


def peer_logits(path: Path, chunks: list[list[int]], threads: int) -> Iterator[np.ndarray]:
    with closing(PeerModel(path)) as peer:
        yield from (peer.logits(chunk[:-1], CONTEXT // 2, threads) for chunk in chunks)


def mixes(source: llamacore.Model, chunks: list[list[int]], scratch: Path) -> None:
    reference = list(map(log_softmax, our_logits(source, chunks)))
    print("| mix | MB | KL from F16 | same top token | prompt speed | generation speed |")
    print("| --- | --: | --: | --: | --: | --: |")
    works = (Workload(prompt=32), Workload(steps=4))
    baselines = [Trial(source, work) for work in works]
    for mix in MIXES:
        path = llamacore.quantize(source.path, scratch / "ours.gguf", mix, threads=2, progress=False)
        with llamacore.Model(path, threads=2) as model:
            kl, same = divergences(reference, our_logits(model, chunks))
            trials = zip(baselines, (Trial(model, work) for work in works), strict=True)
            speeds = " | ".join(
                f"{median(a.seconds() / b.seconds() for _ in range(3)):.1f}×" for a, b in trials
            )
        print(
            f"| {mix} | {path.stat().st_size / 1e6:,.0f} | {mean_and_error(kl)} | {same:.1%} | {speeds} |",
            flush=True,
        )


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, which `make` writes unless an earlier run has."""
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        make(draft)
        draft.replace(path)
    return path


class Comparison:
    """Our files of one model and llama.cpp's, with their divergences as llama.cpp computes them."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.source = args, model_file(f"{args.model}-F16")
        self.folder = FOLDER / f"{args.model}-{args.text.stem}-{args.calibration_chunks}"
        self.folder.mkdir(exist_ok=True)
        # Against a calibration, an imatrix gets the built-in text too, so that both sides see the same.
        self.varied = args.what == "calibrated"
        tokenizer = llamacore.Tokenizer.load(self.source)
        text, library = args.text.read_text("utf-8"), Path(sysconfig.get_path("stdlib"))
        code = "".join((library / name).read_text("utf-8")[3000:9000] for name in CODE)
        self.chunks = {
            kind: Text(kind, content).chunks(tokenizer, CONTEXT, "Use a longer one")[:count]
            for kind, content, count in (
                ("text", text[:-100_000], args.chunks),
                ("code", code, args.code_chunks),
            )
        }
        tokens = tokenizer.encode(text[-100_000:].partition("\n")[2], parse_special=False)
        self.calibration = tokenizer.decode(tokens[: args.calibration_chunks * CONTEXT + 16])

    def imatrix(self, by: str) -> Path:
        def make(out: Path) -> None:
            text = self.folder / "imatrix.txt"
            text.write_text(self.calibration + VARIED * self.varied, "utf-8")
            if by == "llamacore":
                with llamacore.Model(self.source, threads=self.args.threads) as model:
                    llamacore.imatrix(model, text, out)
                return
            flags = ["-c", CONTEXT, "-t", self.args.threads, "--no-ppl", "-o", out]
            command = ["llama-imatrix", "-m", self.source, "-f", text, *flags]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)

        return kept(self.folder / f"{by}{'-varied' * self.varied}.imatrix.gguf", make)

    def theirs(self, mix: str, with_imatrix: bool) -> Path:
        def make(out: Path) -> None:
            imatrix = self.imatrix(self.args.imatrix_by) if with_imatrix else None
            peer_quantize(self.source, out, mix, imatrix, self.args.threads)

        tag = f"-{self.args.imatrix_by}{'-varied' * self.varied}" if with_imatrix else ""
        return kept(self.folder / f"theirs-{mix}{tag}.gguf", make)

    def ours(self, name: str, **options: object) -> Path:
        """It is made in a process of its own, whose cost goes into a file beside it."""

        def make(out: Path) -> None:
            before = os.times()
            settings = {"source": str(self.source), "out": str(out), "threads": self.args.threads, **options}
            seconds, peak = run(f"import llamacore; llamacore.quantize(**{settings!a})")
            busy = sum(os.times()[2:4]) - sum(before[2:4])
            (self.folder / f"ours-{name}.txt").write_text(f"{seconds:,.0f} | {busy:,.0f} | {peak:,.0f}")

        return kept(self.folder / f"ours-{name}.gguf", make)

    def divergences(self, path: Path, kind: str) -> np.ndarray:
        chunks, threads = self.chunks[kind], self.args.threads
        suffix = f"{kind}-{len(chunks)}.npy"

        def write_reference(out: Path) -> None:
            np.save(out, [log_softmax(logits) for logits in peer_logits(self.source, chunks, threads)])

        def score(out: Path) -> None:
            reference = np.load(kept(self.folder / f"reference-{suffix}", write_reference), mmap_mode="r")
            np.save(out, divergences(reference, peer_logits(path, chunks, threads))[0])

        return np.load(kept(self.folder / f"{path.stem}-{suffix}", score))

    def cells(self, ours: Path, theirs: Path, kind: str) -> str:
        a, b = self.divergences(ours, kind), self.divergences(theirs, kind)
        ratio = a.mean() / b.mean()
        error = (a - ratio * b).std() / len(a) ** 0.5 / b.mean()
        return f"{mean_and_error(a)} | {mean_and_error(b)} | {ratio:.2f} ± {error:.2f}"


def peer(files: Comparison, only: list[str] | None) -> None:
    print("| mix | our KL | llama.cpp's | ratio | bytes, ours less theirs |\n| --- | --: | --: | --: | --: |")
    for mix, with_imatrix in RIVALS:
        if only and mix not in only:
            continue
        imatrix = str(files.imatrix("llamacore")) if with_imatrix else None
        ours = files.ours(mix + "-imatrix" * with_imatrix, mix=mix, imatrix=imatrix)
        theirs = files.theirs(mix, with_imatrix)
        larger = ours.stat().st_size - theirs.stat().st_size
        name = mix + " with imatrix" * with_imatrix
        print(f"| {name} | {files.cells(ours, theirs, 'text')} | {larger} |", flush=True)


def estimate(files: Comparison, only: list[str] | None) -> None:
    print("| mix | KL with estimated importance | with none | ratio |\n| --- | --: | --: | --: |")
    for mix in only or ["Q4_K_M", "Q4_0"]:
        make = partial(llamacore.quantize, files.source, mix=mix, threads=files.args.threads)
        with mock.patch("llamacore.quantizing.rounding._POWER", 0):
            even = kept(files.folder / f"ours-{mix}-even.gguf", make)
        print(f"| {mix} | {files.cells(files.ours(mix, mix=mix), even, 'text')} |", flush=True)


def calibrated(files: Comparison, only: list[str] | None, picture: Path) -> None:
    print("| file | MB | llama.cpp's | our KL | llama.cpp's | ratio | on code | llama.cpp's | ratio ", end="")
    print("| seconds | CPU seconds | peak MB |\n| ---" + " | --:" * 11 + " |")
    points: dict[str, dict[str, tuple[float, float]]] = {}
    for name in only or CALIBRATED:
        mix = name.removeprefix("size-")
        theirs = files.theirs(mix, with_imatrix=True)
        goal = {"mix": mix} if mix == name else {"size": theirs.stat().st_size}
        ours = files.ours(f"{name}-calibrated", calibration=files.calibration, **goal)
        sizes = " | ".join(f"{path.stat().st_size / 1e6:,.1f}" for path in (ours, theirs))
        scores = " | ".join(files.cells(ours, theirs, kind) for kind in files.chunks)
        print(f"| {name} | {sizes} | {scores} | {ours.with_suffix('.txt').read_text()} |", flush=True)
        own = "llamacore, calibration=" + ("" if mix == name else " and size=")
        for maker, path in (("llama.cpp, with an imatrix", theirs), (own, ours)):
            point = path.stat().st_size / 1e6, files.divergences(path, "text").mean()
            points.setdefault(maker, {})[mix if mix == name or path == theirs else ""] = point
    plot(points, files.args.model, picture)


def plot(points: dict[str, dict[str, tuple[float, float]]], title: str, out: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}
    figure, axes = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for (maker, own), marker in zip(points.items(), "os*", strict=False):
        axes.plot(*zip(*sorted(own.values()), strict=True), marker, label=maker, markersize=8)
        for mix, point in own.items():
            axes.annotate(mix, point, xytext=(7, -3), textcoords="offset points", fontsize=8)
    axes.set(
        title=title, xlabel="file size in MB", ylabel="KL divergence from F16", yscale="log", xmargin=0.15
    )
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter=ticker.NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(out, metadata={"Date": None, "Creator": None})


def speed(model: str, scratch: Path, rounds: int) -> None:
    out, checkpoint = str(scratch / "out.gguf"), checkpoint_of(model)
    ours = f"import llamacore; out = {out!r}"
    folder = str(Path(__file__).parent)
    theirs = f"import sys; sys.path[0] = {folder!r}; from files import *; out = Path({out!r})"
    jobs = {
        "llamacore quantize, Q4_K_M": f"{ours}; llamacore.quantize(path, out, 'Q4_K_M', threads=2)",
        "llama.cpp, Q4_K_M": f"{theirs}; peer_quantize(Path(path), out, 'Q4_K_M')",
        "llamacore convert, F16": f"{ours}; llamacore.convert({checkpoint!r}, out, threads=2)",
    }
    samples = [
        {job: run(code, str(model_file(f"{model}-F16"))) for job, code in jobs.items()} for _ in range(rounds)
    ]
    print("| job | seconds | peak resident MB |\n| --- | --: | --: |")
    for job in jobs:
        seconds, peak = (median(sample[job][i] for sample in samples) for i in (0, 1))
        print(f"| {job} | {seconds:.1f} | {peak:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["mixes", "peer", "calibrated", "estimate", "speed"])
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--model", default="1.7B", help="1.7B, 360M, 135M or granite-350m")
    parser.add_argument("--chunks", type=int, default=16, help="of TEXT, to score")
    parser.add_argument("--code-chunks", type=int, default=8, help="of Python's library, to score")
    parser.add_argument("--calibration-chunks", type=int, default=28)
    parser.add_argument("--only", nargs="+", metavar="MIX", help="for calibrated, also size-MIX")
    parser.add_argument("--imatrix-by", choices=["llama.cpp", "llamacore"], default="llama.cpp")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/quantization.svg")
    parser.add_argument("-t", "--threads", type=int, default=2, help="for all but mixes and speed")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.text is None and args.what != "speed":
        parser.error(f"{args.what} needs a TEXT")
    if args.what in ("peer", "estimate"):
        return (peer if args.what == "peer" else estimate)(Comparison(args), args.only)
    if args.what == "calibrated":
        return calibrated(Comparison(args), args.only, args.plot)
    path = model_file(f"{args.model}-F16")
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        if args.what == "speed":
            return speed(args.model, Path(folder), args.rounds)
        source = llamacore.Model(path, threads=2)
        return mixes(source, cut(source, args.text, CONTEXT, args.chunks), Path(folder))


if __name__ == "__main__":
    main()

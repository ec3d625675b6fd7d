"""Tokens per second, measured as llama-bench measures them: on random tokens, with no sampling."""

import math
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from llamacore import _core
from llamacore.arguments import integer
from llamacore.context import Context
from llamacore.header import model_info
from llamacore.model import Model
from llamacore.runtime.loaded import generator_of


@dataclass(frozen=True)
class Workload:
    """A prompt of `prompt` tokens, then `steps` single tokens, all after `depth` untimed ones.

    With several `sequences`, each takes those single tokens, in shared steps.
    """

    prompt: int = 0
    steps: int = 0
    depth: int = 0
    sequences: int = 1

    @property
    def tokens(self) -> int:
        return self.prompt + self.steps * self.sequences

    def __str__(self) -> str:
        parts = [f"{name}{count}" for name, count in (("pp", self.prompt), ("tg", self.steps)) if count]
        together = f" x{self.sequences}" if self.sequences > 1 else ""
        return "+".join(parts) + together + (f" @ d{self.depth}" if self.depth else "")


class Trial:
    """A workload that is warmed up and ready to be timed, any number of times."""

    def __init__(self, model: Model, work: Workload) -> None:
        self._work = work
        self._start = Context(model, size=work.depth + work.prompt + work.steps)
        self._ids = range(model.vocab_size)
        self._observer: _core.Observations | None = None
        if work.depth:
            self._start.eval(self._random_tokens(work.depth))
        self._start.fork().eval(self._random_tokens(min(8, work.prompt + work.steps)))
        if work.sequences > 1:
            self._seconds_together(1)

    def observe(self) -> _core.Observations:
        """Start adding up the time of each operation."""
        self._observer = _core.Observations(inputs=False)
        return self._observer

    def seconds(self) -> float:
        if self._work.sequences > 1:
            return self._seconds_together(self._work.steps)
        context = self._start.fork()
        context._state.observer = self._observer
        calls = [self._random_tokens(self._work.prompt)] if self._work.prompt else []
        calls += [[token] for token in self._random_tokens(self._work.steps)]
        start = time.perf_counter()
        for tokens in calls:
            context.eval(tokens)
        return time.perf_counter() - start

    def _seconds_together(self, steps: int) -> float:
        state = self._start._state

        def run() -> float:
            sequences = [state.sequence.fork() for _ in range(self._work.sequences)]
            for sequence in sequences:
                sequence.reserve(self._work.steps)  # so that the warm-up lets a GPU's pool of pages grow
            tokens = iter(self._random_tokens(steps * len(sequences)))
            start = time.perf_counter()
            for _ in range(steps):
                spans = [_core.Span(sequence, [next(tokens)], 1) for sequence in sequences]
                state.engine.step(spans, observer=self._observer)
            return time.perf_counter() - start

        return state.engine.lock.hold(run)

    def _random_tokens(self, count: int) -> list[int]:
        return random.Random(count).choices(self._ids, k=count)


def demands(model: Model, work: Workload) -> tuple[int, int]:
    """The bytes that the workload must read, and its multiply-adds at one for each weight and token."""
    tensors = {tensor.name: tensor for tensor in model_info(model.path).tensors}
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    key = f"{model.architecture}.expert_"
    share = model.metadata.get(f"{key}used_count", 0) / (model.metadata.get(f"{key}count") or 1)
    batch_size = model._runtime.engine.batch_size
    full, rest = divmod(work.prompt, batch_size)
    passes = [(batch_size, full), (rest, 1), (work.sequences, work.steps)]  # their tokens, and how many
    outputs = bool(work.prompt) + work.steps
    read: float = outputs * head.nbytes
    multiply_adds: float = (bool(work.prompt) + work.steps * work.sequences) * math.prod(head.shape)
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            chance = share if "_exps." in name else 1  # that a token uses a given weight
            read += tensor.nbytes * sum(count * (1 - (1 - chance) ** size) for size, count in passes)
            multiply_adds += work.tokens * chance * math.prod(tensor.shape)
    first = work.depth + work.prompt + 1
    tables = Context(model)._state.sequence.page_tables
    read += work.sequences * sum(
        size * min(n, window) for n in range(first, first + work.steps) for size, window, *_ in tables
    )
    return round(read), round(multiply_adds)


def bench(
    model: Model,
    *,
    prompt: int = 0,
    generate: int = 0,
    depth: int = 0,
    parallel: int = 1,
    repetitions: int = 5,
    profile: bool = False,
) -> dict[str, Any]:
    """Time a prompt of `prompt` random tokens and then `generate` single ones, after `depth` untimed ones.

    `parallel` sequences generate together. The result has llama-bench's field names, such as `avg_ts` for the
    mean tokens per second. With `profile`, its `profile_ns` has the time of each operation.
    """
    runtime, repetitions = generator_of("model", model), integer("repetitions", repetitions, 1)
    counts = {"prompt": prompt, "generate": generate, "depth": depth}
    prompt, generate, depth = (integer(name, count, 0) for name, count in counts.items())
    work = Workload(prompt, generate, depth, integer("parallel", parallel, 1))
    if not work.tokens:
        raise ValueError("prompt and generate are both 0, so there is nothing to measure")
    if prompt and parallel > 1:
        raise ValueError("parallel applies only to generation, so it cannot be combined with prompt")
    trial = Trial(model, work)
    observer = trial.observe() if profile else None
    seconds = [trial.seconds() for _ in range(repetitions)]
    rates = [work.tokens / each for each in seconds]
    deviation = statistics.stdev if repetitions > 1 else lambda _: 0.0
    read, multiply_adds = demands(model, work)
    tensors = model_info(model.path).tensors
    formats: Counter[str] = Counter()
    for tensor in tensors:
        formats[tensor.format] += tensor.nbytes
    row = {
        "model_filename": str(model.path),
        "model_type": f"{model.architecture} {formats.most_common(1)[0][0]}",
        "model_size": formats.total(),
        "model_n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "backends": model.device.backend,
        "devices": str(model.device),
        "n_gpu_layers": model.device.gpu_layers,
        "n_cpu_moe": len(model.device.cpu_experts),
        "n_threads": model.threads,
        "n_batch": runtime.engine.batch_size,
        "type_k": runtime.cache_types[0],
        "type_v": runtime.cache_types[1],
        "n_prompt": work.prompt,
        "n_gen": work.steps,
        "n_depth": work.depth,
        "n_parallel": work.sequences,
        "test": str(work),
        "avg_ns": round(statistics.mean(seconds) * 1e9),
        "stddev_ns": round(deviation(seconds) * 1e9),
        "avg_ts": statistics.mean(rates),
        "stddev_ts": deviation(rates),
        "gb_per_s": read / statistics.mean(seconds) / 1e9,
        "gmac_per_s": multiply_adds / statistics.mean(seconds) / 1e9,
        "samples_ns": [round(each * 1e9) for each in seconds],
        "samples_ts": rates,
    }
    if observer:
        by_operation = observer.seconds
        by_operation["between operations"] = sum(seconds) - sum(by_operation.values())
        ranked = sorted(by_operation.items(), key=lambda item: -item[1])
        row["profile_ns"] = {name: round(total / repetitions * 1e9) for name, total in ranked}
    return row

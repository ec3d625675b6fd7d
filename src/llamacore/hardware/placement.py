"""Where a model's layers run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby


class Placement(str):
    """`"cpu"`, or the device and what stays on the CPU, in words.

    `backend` is "cpu", "metal" or "opencl". `gpu_layers` counts the layers on the device. `on_cpu` has the
    reason for each part that is not there, under the layer's number, "embedding" or "head".
    """

    backend: str
    gpu_layers: int
    on_cpu: dict[int | str, str]

    @classmethod
    def _of(cls, device: object, reasons: Sequence[str]) -> Placement:
        """`reasons` has the embedding's, each layer's and the head's, which are empty on the device."""
        layers = len(reasons) - 2
        parts: list[int | str] = ["embedding", *range(layers), "head"]
        on_cpu = {part: reason for part, reason in zip(parts, reasons, strict=True) if reason}
        count = reasons[1:-1].count("")
        words = f"{device}, {count} of {layers} layers" if count else "cpu"
        for reason in dict.fromkeys(on_cpu.values()) if count else ():
            words += f"; {_listed([part for part in on_cpu if on_cpu[part] == reason])} on the CPU: {reason}"
        placement = cls(words)
        placement.backend = words.partition(":")[0]
        placement.gpu_layers, placement.on_cpu = count, on_cpu
        return placement


def _listed(parts: list[int | str]) -> str:
    numbers = [part for part in parts if isinstance(part, int)]
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    names = [f"the {part}" for part in parts if isinstance(part, str)]
    return " and ".join([*names, f"layer{'s' * (len(numbers) > 1)} {spans}"] if numbers else names)

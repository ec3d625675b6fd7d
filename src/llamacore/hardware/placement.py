"""Where a model's layers run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from llamacore._core import Obstacle


class Placement(str):
    """`"cpu"`, or the device and what stays on the CPU, in words.

    `backend` is "cpu", "metal" or "opencl". `gpu_layers` counts the layers on the device. `on_cpu` has the
    reason for each part that is not there, under the layer's number, "embedding" or "head".
    """

    backend: str
    gpu_layers: int
    on_cpu: dict[int | str, str]

    @classmethod
    def _of(cls, device: object, blocks: Sequence[tuple[int, Obstacle | None]]) -> Placement:
        """`blocks` has each block's layer and what keeps it on the CPU, from the embedding to the head."""
        layers = blocks[-1][0]
        ends = {-1: "embedding", layers: "head"}
        on_cpu = {ends.get(layer, layer): obstacle.reason for layer, obstacle in blocks if obstacle}
        count = sum(layer not in on_cpu for layer in range(layers))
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

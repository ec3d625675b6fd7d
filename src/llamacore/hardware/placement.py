"""Where a model's layers run."""

from __future__ import annotations

from itertools import groupby

from llamacore._core import Engine


class Placement(str):
    """`"cpu"`, or the device and what stays on the CPU, in words.

    `backend` is "cpu", "cuda", "metal" or "opencl". `gpu_layers` counts the layers on the device. `on_cpu`
    has the reason for each part that is not there, under the layer's number, "embedding", "head" or
    "experts". `cpu_experts` has the layers on the device whose routed experts are on the CPU, each with its
    reason. `batch_invariant` says whether a token's logits have the same bits in any batch.
    """

    backend: str
    gpu_layers: int
    on_cpu: dict[int | str, str]
    cpu_experts: dict[int, str]
    batch_invariant: bool

    @classmethod
    def _of(cls, device: object, core: Engine) -> Placement:
        blocks = core.placement  # from the embedding to the head: a layer, and what keeps it on the CPU
        layers = blocks[-1][0]
        ends = {-1: "embedding", layers: "head"}
        on_cpu = {ends.get(layer, layer): obstacle.reason for layer, obstacle in blocks if obstacle}
        count = sum(layer not in on_cpu for layer in range(layers))
        words = f"{device}, {count} of {layers} layers" if count else "cpu"
        for reason in dict.fromkeys(on_cpu.values()) if count else ():
            words += f"; {_listed([part for part in on_cpu if on_cpu[part] == reason])} on the CPU: {reason}"
        experts = {layer: obstacle.reason for layer, obstacle in core.host_experts.items()}
        for reason in (reasons := dict.fromkeys(experts.values())):
            owners = _listed([layer for layer in experts if experts[layer] == reason])
            words += f"; the experts of {owners} on the CPU: {reason}"
        if experts:
            on_cpu["experts"] = "; ".join(reasons)
        if core.streamed_from:
            words += f"; a batch of {core.streamed_from} tokens or more streams experts through the GPU"
        if core.batch_dependence:
            words += f"; the last bits of a result depend on its batch: {core.batch_dependence}"
        placement = cls(words)
        placement.batch_invariant = not core.batch_dependence
        placement.backend = words.partition(":")[0]
        placement.gpu_layers, placement.on_cpu, placement.cpu_experts = count, on_cpu, experts
        return placement


def _listed(parts: list[int | str]) -> str:
    numbers = [part for part in parts if isinstance(part, int)]
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    names = [f"the {part}" for part in parts if isinstance(part, str)]
    return " and ".join([*names, f"layer{'s' * (len(numbers) > 1)} {spans}"] if numbers else names)

"""What is known of a model before it is loaded."""

import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from llamacore import Model, model_info

Task: TypeAlias = Literal["generate", "embed", "rerank"]

_POOLING_TASKS: dict[object, Task] = {1: "embed", 2: "embed", 3: "embed", 4: "rerank"}


class OnDemand:
    """A model that the server opens, as `Model(source, **arguments)`, when a request needs it.

    It is downloaded, and converted if need be, at once. `defaults` add to the server's, for this model alone.
    """

    def __init__(
        self, source: str | os.PathLike[str], *, defaults: Mapping[str, Any] | None = None, **arguments: Any
    ) -> None:
        inspect.signature(Model).bind(source, **arguments)
        self.source = Path(source).absolute() if Path(source).exists() else source
        self.defaults, self.arguments = dict(defaults or {}), arguments
        info = model_info(
            source, **{name: arguments.get(name) for name in ("quantize", "revision", "progress")}
        )
        self.task = task_of(info.metadata, [tensor.name for tensor in info.tensors])
        self.weight_bytes = sum(tensor.nbytes for tensor in info.tensors)


def lacks_gpu_room(model: Model, arguments: Mapping[str, Any]) -> bool:
    """Whether layers or experts are on the CPU, although no argument limits the model's use of a GPU."""
    is_limited = any(arguments.get(name) is not None for name in ("gpu_layers", "gpu_bytes"))
    if is_limited or arguments.get("cpu_moe") or arguments.get("device") == "cpu":
        return False
    return bool(model.device.on_cpu.keys() - {"embedding", "head"})


def task_of(metadata: Mapping[str, Any], tensors: Collection[str] = ()) -> Task:
    """What a model was made for. Older files of encoders do not say how they pool."""
    architecture = metadata.get("general.architecture")
    if stated := _POOLING_TASKS.get(metadata.get(f"{architecture}.pooling_type")):
        return stated
    if "cls.output.weight" in tensors or f"{architecture}.classifier.output_labels" in metadata:
        return "rerank"
    return "generate" if metadata.get(f"{architecture}.attention.causal", True) else "embed"

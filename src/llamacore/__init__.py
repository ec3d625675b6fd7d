"""Run GGUF language models.

>>> model = llamacore.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> print(model.chat().send("Why is the sky blue?"))
"""

import importlib
import logging
from typing import TYPE_CHECKING

from llamacore._version import __version__
from llamacore.errors import (
    ContextOverflowError,
    DeviceError,
    DeviceWarning,
    LlamacoreError,
    ModelFileError,
    OutOfMemoryError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from llamacore import kernels
    from llamacore.chat import Chat
    from llamacore.completion import Completion, Timings, Token, Usage
    from llamacore.context import Context
    from llamacore.hardware.devices import Device, devices, self_test
    from llamacore.hardware.placement import Placement
    from llamacore.header import ModelInfo, TensorInfo, model_info
    from llamacore.lora import Lora
    from llamacore.measure.bench import bench
    from llamacore.measure.importance import imatrix
    from llamacore.measure.quality import Perplexity, perplexity
    from llamacore.model import Model
    from llamacore.prepare import convert, quantize
    from llamacore.runtime.batches import Request
    from llamacore.sampler import Sampler, SamplerState
    from llamacore.stream import AsyncStream, Stream
    from llamacore.system import system_info
    from llamacore.text.replies.events import Reasoning, Text, ToolCall, ToolCallDelta
    from llamacore.text.tokenizer import Tokenizer
else:
    # A module loads when one of its names is first used, so a program pays only for what it uses.
    _NAMES = {
        "chat": ["Chat"],
        "completion": ["Completion", "Timings", "Token", "Usage"],
        "context": ["Context"],
        "header": ["ModelInfo", "TensorInfo", "model_info"],
        "lora": ["Lora"],
        "runtime.batches": ["Request"],
        "measure.bench": ["bench"],
        "measure.importance": ["imatrix"],
        "measure.quality": ["Perplexity", "perplexity"],
        "model": ["Model"],
        "prepare": ["convert", "quantize"],
        "hardware.placement": ["Placement"],
        "hardware.devices": ["Device", "devices", "self_test"],
        "sampler": ["Sampler", "SamplerState"],
        "stream": ["AsyncStream", "Stream"],
        "system": ["system_info"],
        "text.replies.events": ["Reasoning", "Text", "ToolCall", "ToolCallDelta"],
        "text.tokenizer": ["Tokenizer"],
    }

    def __getattr__(name: str) -> object:
        if name == "kernels":
            return importlib.import_module(f"{__name__}.kernels")
        for module, names in _NAMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncStream",
    "Chat",
    "Completion",
    "Context",
    "ContextOverflowError",
    "Device",
    "DeviceError",
    "DeviceWarning",
    "LlamacoreError",
    "Lora",
    "Model",
    "ModelFileError",
    "ModelInfo",
    "OutOfMemoryError",
    "Perplexity",
    "Placement",
    "Reasoning",
    "Request",
    "Sampler",
    "SamplerState",
    "Stream",
    "TensorInfo",
    "Text",
    "Timings",
    "Token",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedModelError",
    "Usage",
    "__version__",
    "bench",
    "convert",
    "devices",
    "imatrix",
    "kernels",
    "model_info",
    "perplexity",
    "quantize",
    "self_test",
    "system_info",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

"""Run GGUF language models.

>>> model = llamacore.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> print(model.chat().send("Why is the sky blue?"))
"""

# ruff: noqa: I001 - sorting would give each name an import of its own

import importlib
import logging
from typing import TYPE_CHECKING

from llamacore import errors
from llamacore._version import __version__ as __version__
from llamacore.errors import *  # noqa: F403 - all of them are public

if TYPE_CHECKING:  # `as` marks a name as public. Bundlers such as PyInstaller also find the modules here.
    from llamacore import kernels as kernels
    from llamacore.chat import Chat as Chat
    from llamacore.completion import (
        Completion as Completion,
        Timings as Timings,
        Token as Token,
        Usage as Usage,
    )
    from llamacore.context import Context as Context
    from llamacore.hardware.devices import Device as Device, devices as devices, self_test as self_test
    from llamacore.hardware.placement import Placement as Placement
    from llamacore.header import ModelInfo as ModelInfo, TensorInfo as TensorInfo, model_info as model_info
    from llamacore.lora import Lora as Lora
    from llamacore.measure.bench import bench as bench
    from llamacore.measure.importance import imatrix as imatrix
    from llamacore.measure.quality import Perplexity as Perplexity, perplexity as perplexity
    from llamacore.model import Model as Model
    from llamacore.prepare import convert as convert, quantize as quantize
    from llamacore.runtime.batches import Request as Request
    from llamacore.runtime.options import GenerateOptions as GenerateOptions
    from llamacore.sampler import Sampler as Sampler, SamplerState as SamplerState
    from llamacore.sources.manage import (
        CachedModel as CachedModel,
        cached_models as cached_models,
        pull as pull,
        remove_model as remove_model,
    )
    from llamacore.stream import AsyncStream as AsyncStream, Stream as Stream
    from llamacore.system import system_info as system_info
    from llamacore.text.chat_options import ChatOptions as ChatOptions
    from llamacore.text.replies.events import (
        Reasoning as Reasoning,
        Text as Text,
        ToolCall as ToolCall,
        ToolCallDelta as ToolCallDelta,
    )
    from llamacore.text.tokenizer import Tokenizer as Tokenizer
else:
    # A module loads when one of its names is first used, so a program pays only for what it uses.
    _NAMES = {
        "chat": ["Chat"],
        "completion": ["Completion", "Timings", "Token", "Usage"],
        "context": ["Context"],
        "header": ["ModelInfo", "TensorInfo", "model_info"],
        "lora": ["Lora"],
        "runtime.batches": ["Request"],
        "runtime.options": ["GenerateOptions"],
        "measure.bench": ["bench"],
        "measure.importance": ["imatrix"],
        "measure.quality": ["Perplexity", "perplexity"],
        "model": ["Model"],
        "prepare": ["convert", "quantize"],
        "hardware.placement": ["Placement"],
        "hardware.devices": ["Device", "devices", "self_test"],
        "sampler": ["Sampler", "SamplerState"],
        "sources.manage": ["CachedModel", "cached_models", "pull", "remove_model"],
        "stream": ["AsyncStream", "Stream"],
        "system": ["system_info"],
        "text.chat_options": ["ChatOptions"],
        "text.replies.events": ["Reasoning", "Text", "ToolCall", "ToolCallDelta"],
        "text.tokenizer": ["Tokenizer"],
    }
    _ERRORS = [name for name in dir(errors) if not name.startswith("_")]
    __all__ = sorted({"__version__", "kernels", *_ERRORS}.union(*_NAMES.values()))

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


logging.getLogger(__name__).addHandler(logging.NullHandler())

"""From an open GGUF file to the `Runtime` that runs it."""

import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path

from llamacore import _core
from llamacore.errors import LlamacoreError
from llamacore.formats.fingerprint import fingerprints
from llamacore.formats.metadata import Metadata
from llamacore.hardware.placement import Placement
from llamacore.runtime.embeddings import longest_text
from llamacore.runtime.engine import Engine
from llamacore.runtime.image_encoder import ImageEncoder
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.loading import Loading
from llamacore.sampler import recommended_settings
from llamacore.text.tokenizer import Tokenizer


def open_runtime(
    file: _core.Gguf,
    path: Path,
    loading: Loading,
    *,
    input_files: list[Path],
    batch_size: int | None,
    chat_template: str | None,
    fetch_mmproj: Callable[[], Path],
) -> tuple[Runtime, Placement]:
    """Load the tokenizer and the weights. `file` is open from `path`."""
    metadata = Metadata(file.metadata)
    tokenizer, fault = None, None  # a fault in the weights is the one to report first
    if metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab"):
        try:
            tokenizer = Tokenizer(metadata, chat_template=chat_template)
        except LlamacoreError as error:
            fault = copy(error)  # without a traceback, whose cycle would keep the weights alive
    core = loading.choice.load(partial(loading.run, file))
    if fault:
        raise copy(fault)
    loading.draft_head = None  # `loading` outlives `close`, and must not keep the file open
    placement = loading.choice.settle(core)
    usual_size = min(core.context_length, longest_text(metadata) or sys.maxsize)
    engine, prints = Engine(core, batch_size, loading.isa), fingerprints(metadata, file.tensors)
    runtime = Runtime(
        path,
        input_files,
        metadata,
        frozenset(tensor.name for tensor in file.tensors),
        prints,
        tokenizer,
        recommended_settings(metadata),
        engine,
        loading.context_size or usual_size,
        loading.cache_types,
        has_own_budget=loading.cache_bytes is not None,
        images=ImageEncoder(engine, prints[0], fetch_mmproj, loading.image_encoder),
    )
    return runtime, placement

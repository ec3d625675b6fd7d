"""What tells one model from another, wherever its file lies and however it is split."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

from llamacore import _core

# Training, merging and quantizing change every row of a tensor, so a few rows stand for it.
_SAMPLE_BYTES = 1 << 13


def fingerprints(metadata: Mapping[str, Any], tensors: list[_core.Tensor]) -> list[str]:
    """The model's fingerprint, and then the one of its conversion by the first release, if that differs."""
    prefix = f"{metadata.get('general.architecture')}."
    keys = {key: value for key, value in metadata.items() if key.startswith(prefix)}
    earlier = {key: value for key, value in keys.items() if key != prefix + "rope.scaling.yarn_truncate"}
    if prefix in ("llama.", "qwen2.", "qwen3.", "qwen3moe."):  # a sliding window used to end the context
        earlier.pop(prefix + "attention.sliding_window_pattern", None)
        if window := earlier.pop(prefix + "attention.sliding_window", None):
            earlier[prefix + "context_length"] = window
    earlier_tensors = tensors
    blocks, head = keys.get(prefix + "block_count"), keys.get(prefix + "nextn_predict_layers")
    if isinstance(blocks, int) and isinstance(head, int):  # the draft head used to be left out
        layers = earlier[prefix + "block_count"] = blocks - earlier.pop(prefix + "nextn_predict_layers")
        earlier_tensors = [tensor for tensor in tensors if not tensor.name.startswith(f"blk.{layers}.")]
        if kinds := earlier.get(prefix + "attention.recurrent_layers"):
            earlier[prefix + "attention.recurrent_layers"] = (
                kinds[:layers] if isinstance(kinds, tuple) else kinds
            )
    own = _fingerprint(keys, tensors)
    return [own] if earlier == keys else [own, _fingerprint(earlier, earlier_tensors)]


def _fingerprint(keys: Mapping[str, Any], tensors: list[_core.Tensor]) -> str:
    """A digest of the architecture's keys, and of each tensor's name, format, shape and middle rows.

    Saved contexts hold it, so it must stay the same for every file.
    """
    digest = hashlib.sha256(repr(sorted(keys.items())).encode(errors="replace"))
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        rows = math.prod(tensor.shape[:-1]) if tensor.nbytes else 0
        count = min(rows, max(1, _SAMPLE_BYTES * rows // max(1, tensor.nbytes)))
        digest.update(f"{tensor.name} {tensor.format} {tensor.shape}".encode(errors="replace"))
        digest.update(tensor.read((rows - count) // 2, count).data)
    return digest.hexdigest()

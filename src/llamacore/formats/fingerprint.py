"""What tells one model from another, wherever its file lies and however it is split."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

from llamacore import _core

# Training, merging and quantizing change every row of a tensor, so a few rows stand for it.
_SAMPLE_BYTES = 1 << 13


def fingerprint(metadata: Mapping[str, Any], tensors: list[_core.Tensor]) -> str:
    """A digest of the architecture's keys, and of each tensor's name, format, shape and middle rows.

    Saved contexts hold it, so it must stay the same for every file.
    """
    prefix = f"{metadata.get('general.architecture')}."
    digest = hashlib.sha256(
        repr(sorted(item for item in metadata.items() if item[0].startswith(prefix))).encode(errors="replace")
    )
    for tensor in sorted(tensors, key=lambda tensor: tensor.name):
        rows = math.prod(tensor.shape[:-1])
        count = min(rows, max(1, _SAMPLE_BYTES * rows // max(1, tensor.nbytes)))
        digest.update(f"{tensor.name} {tensor.format} {tensor.shape}".encode(errors="replace"))
        digest.update(tensor.read((rows - count) // 2, count).data)
    return digest.hexdigest()

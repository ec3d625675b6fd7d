"""Importance without an imatrix, from the weights alone.

Training treats a column with unusual inputs unusually: its weights end up much larger or much smaller than
the others. So a column counts for more the further its mean square is from the median, in either direction.
"""

from collections.abc import Iterable

import numpy as np

from llamacore.formats.writer import Rows

# Chosen on SmolLM2-1.7B, by the error that its real imatrix measures. Powers of 2 to 4 do about as well.
_POWER = 3
_FARTHEST = 10


def estimate_importance(chunks: Iterable[Rows], height: int) -> Rows:
    """`float32[matrices, columns]`, for a stack of matrices of `height` rows that comes in runs of rows."""
    sums: list[Rows] = []
    done = 0
    with np.errstate(all="ignore"):  # weights that are not finite get their error from the quantizer
        for rows in chunks:
            if done % height == 0:
                sums.append(np.zeros(rows.shape[1]))
            sums[-1] += np.square(rows).sum(0, np.float64)
            done += len(rows)
        ratio = np.array(sums) / np.median(sums, axis=1, keepdims=True)
        distance = np.nan_to_num(np.maximum(ratio, 1 / ratio), nan=1).clip(1, _FARTHEST)
    return np.asarray(distance**_POWER, np.float32)

"""The model's mathematics in float64 numpy."""

import numpy as np


def doubles(x):
    return np.array(x, np.float64)


def rms_norm(x, weight, epsilon):
    x = doubles(x)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def silu(x):
    small = np.exp(-abs(x))
    return x * np.where(x < 0, small, 1) / (1 + small)


def log_softmax(logits):
    shifted = doubles(logits) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, logits):
    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def rotate(x, positions, frequencies):
    """Apply RoPE to the leading pairs of `x[token, head, size]`."""
    out, end = np.array(x, np.float64), 2 * len(frequencies)
    turned = (out[..., 0:end:2] + 1j * out[..., 1:end:2]) * np.exp(1j * np.outer(positions, frequencies))[
        :, None
    ]
    out[..., 0:end:2], out[..., 1:end:2] = turned.real, turned.imag
    return out


def window(position, size, keep):
    """The positions that a query sees."""
    seen = np.arange(position + 1)
    return seen if position < size else np.r_[seen[:keep], seen[position + 1 - (size - keep) :]]


def attention(q, k, v, scale, frequencies, size, keep):
    """Each query attends to its window as if that were the whole text, at positions 0 and up."""
    group = q.shape[1] // k.shape[1]
    k, v = np.repeat(k, group, axis=1), np.repeat(doubles(v), group, axis=1)
    size = min(size, len(q))
    keys, out = rotate(k[:size], np.arange(size), frequencies), []
    queries = rotate(q, np.minimum(np.arange(len(q)), size - 1), frequencies)
    for position, query in enumerate(queries):
        seen = window(position, size, keep)
        if position >= size:
            keys = rotate(k[seen], np.arange(size), frequencies)
        scores = scale * (keys[: len(seen)].swapaxes(0, 1) @ query[..., None])
        out.append((np.exp(log_softmax(scores.swapaxes(1, 2))) @ v[seen].swapaxes(0, 1))[:, 0])
    return np.array(out)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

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
    """Turn the leading pairs of `x[token, head, size]`."""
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
    out = []
    for position in range(len(q)):
        seen = window(position, size, keep)
        query = rotate(q[position : position + 1], [len(seen) - 1], frequencies)[0]
        scores = scale * np.einsum("hd,thd->ht", query, rotate(k[seen], np.arange(len(seen)), frequencies))
        out.append(np.einsum("ht,thd->hd", np.exp(log_softmax(scores)), v[seen]))
    return np.array(out)

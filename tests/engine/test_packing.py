"""Models that nearly fill the memory, or exceed it."""

import os
import shutil

import gguf
import numpy as np
import pytest

from llamacore import Context, Model
from llamacore.hardware import memory


def use_of(tensor):
    return (
        "table" if tensor.name == "token_embd.weight" else "experts" if "_exps" in tensor.name else "always"
    )


def erase_unnoticed(path, tensors):
    before = path.stat()
    with path.open("r+b") as file:
        for tensor in tensors:
            file.seek(tensor.data_offset)
            file.write(bytes(int(tensor.n_bytes)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("share_free", "packed", "mapped"),
    [(1.3, ["always", "experts", "table"], None), (1, ["always"], "table"), (0.99, ["always"], "experts")],
)
def test_what_every_token_reads_is_packed_first(family, tmp_path, monkeypatch, share_free, packed, mapped):
    """A packed matrix no longer depends on the file."""
    case, path = family("qwen3moe"), tmp_path / "m.gguf"
    shutil.copy(case.path, path)
    expected = Context(Model(path)).eval(case.tokens)
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1]
    size = sum(int(tensor.n_bytes) for tensor in matrices)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available_memory", lambda: int(share_free * size))
        model = Model(path, cache_bytes=1 << 24)
    assert ("the rest mapped" in repr(model)) == bool(mapped)

    erase_unnoticed(path, [tensor for tensor in matrices if use_of(tensor) in packed])
    assert np.array_equal(Context(model).eval(case.tokens), expected)
    if mapped:
        erase_unnoticed(path, [tensor for tensor in matrices if use_of(tensor) == mapped])
        assert not np.array_equal(Context(model).eval(case.tokens), expected)


@pytest.mark.parametrize("free", [1000, 60_000, 150_000])
def test_any_part_packed_gives_the_same_bits(tiny, tiny_file, monkeypatch, free):
    expected = Context(tiny).eval([5, 6, 7])
    monkeypatch.setattr(memory, "available_memory", lambda: free)
    model = Model(tiny_file, cache_bytes=1 << 24)
    assert "mapped" in repr(model)
    assert np.array_equal(Context(model).eval([5, 6, 7]), expected)

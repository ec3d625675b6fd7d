"""Saved contexts. docs/architecture.md gives the format."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from llamacore._core import PAGE_TOKENS
from llamacore.arguments import integer, one_of, token_ids
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.atomic import replacing
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.sequence import CacheConfig, SequenceState, cache_types

_MAGIC = b"llamactx"
_VERSION = 1
_OPENING = struct.Struct("<8sIIQ")  # magic, version, the header's size, the file's size
_DIGEST_BYTES = 32
_LONGEST_HEADER = 1 << 16
_LONGEST_NAME = 200


def save(runtime: Runtime, state: SequenceState, path: Path) -> None:
    """`state` is a fork that nothing else uses."""
    state.adapt(None)  # the file could not name an adapter, so only the tokens remain
    sequence = state.sequence
    header = {
        "model": runtime.name[:_LONGEST_NAME],
        "fingerprint": runtime.fingerprint,
        "size": state.config.size,
        "keep": state.config.keep,
        "cache_type": state.config.types,
        "overflow": "shift" if state.shifts else "error",
        "tokens": len(state.tokens),
        "cached": len(sequence),
        "gap_end": sequence.tracks[0][3],
        "sliding_gap_end": sequence.tracks[-1][3],
    }
    text, tokens = json.dumps(header).encode(), np.array(state.tokens, "<i4").tobytes()
    size = _OPENING.size + len(text) + len(tokens) + _cache_bytes(state) + 2 * _DIGEST_BYTES
    with replacing(path, size) as draft, draft.open("wb") as file:
        front = _OPENING.pack(_MAGIC, _VERSION, len(text), size) + text
        file.write(front + hashlib.sha256(front).digest() + tokens)
        digest = hashlib.sha256(tokens)
        pages = (state.engine.core.read_positions(sequence, *run[:3]) for run in _runs(state))
        for data in chain(pages, [sequence.state]):
            digest.update(data.data)
            file.write(data.data)
        file.write(digest.digest())


def load(runtime: Runtime, path: Path) -> SequenceState:
    with path.open("rb") as file:
        header, left = _read_header(file, path)
        try:
            if header["fingerprint"] != runtime.fingerprint:
                raise ModelFileError(
                    f"{path} was saved with another model, {header['model']!r}, and this is {runtime.name!r} "
                    f"from {runtime.path}. Open the same weights in the same quantization"
                )
            return _read_state(file, runtime, header, left - _DIGEST_BYTES)
        except (KeyError, TypeError, ValueError) as error:
            if runtime.engine.closed:
                raise
            raise _damaged(path, str(error)) from None


def _read_header(file: IO[bytes], path: Path) -> tuple[Any, int]:
    """Also returns the number of bytes after it."""
    opening, found = file.read(_OPENING.size), os.fstat(file.fileno()).st_size
    if not _MAGIC.startswith(opening[: len(_MAGIC)]):
        raise ModelFileError(f"{path} is not a saved context. Give a file that Context.save wrote")
    if len(opening) < _OPENING.size:
        raise _damaged(path, f"it is cut short, at {found} bytes")
    _, version, header_size, size = _OPENING.unpack(opening)
    if version > _VERSION:
        raise UnsupportedModelError(
            f"{path} is a saved context of version {version}, and this llamacore reads up to {_VERSION}. "
            "Upgrade llamacore"
        )
    if found != size:
        fault = "is cut short" if found < size else "is too long"
        raise _damaged(path, f"it {fault}, with {found} bytes where {size} were written")
    text = file.read(min(header_size, _LONGEST_HEADER))
    if file.read(_DIGEST_BYTES) != hashlib.sha256(opening + text).digest():
        raise _damaged(path, "its header does not match its checksum")
    try:
        return json.loads(text), size - file.tell()
    except (ValueError, RecursionError):
        raise _damaged(path, "its header is not JSON") from None


def _read_state(file: IO[bytes], runtime: Runtime, header: Any, left: int) -> SequenceState:
    size = integer("size", header["size"], 1)
    config = CacheConfig(
        size, integer("keep", header["keep"], 0, size - 1), cache_types(header["cache_type"])
    )
    shifts = one_of("overflow", header["overflow"], ("shift", "error")) == "shift"
    count = integer("tokens", header["tokens"], 0, left // 4)
    cached = integer("cached", header["cached"], 0, count)
    gap_ends = integer("gap_end", header["gap_end"], 0), integer("gap", header.get("sliding_gap_end", 0), 0)

    state = SequenceState(runtime.engine, config, shifts=shifts)
    state.shares = False  # another processor's keys and values have other bits, which must stay in here
    tokens = file.read(4 * count)
    state.tokens = np.frombuffer(tokens, "<i4").tolist()
    state.seek(state.tokens, count)
    runtime.scheduler.allocate(lambda: state.sequence.restore(cached, gap_ends))
    if 4 * count + _cache_bytes(state) != left or state.position > count:
        raise ValueError("its size does not agree with its header")
    digest = hashlib.sha256(tokens)
    for track, first, positions, size in _runs(state):
        data = np.frombuffer(file.read(size), np.uint8)
        digest.update(data.data)
        state.engine.core.write_positions(state.sequence, track, first, positions, data)
    recurrent = state.sequence.state
    recurrent[:] = np.frombuffer(file.read(recurrent.size), np.uint8)
    digest.update(recurrent.data)
    if file.read() != digest.digest():
        raise ValueError("its content does not match its checksum")
    token_ids("it", state.tokens, runtime.vocab_size)
    return state


def _runs(state: SequenceState) -> Iterator[tuple[int, int, int, int]]:
    """The positions that the file holds: each run's track, first, count and bytes."""
    length = len(state.sequence)
    for track, (token_bytes, _, gap_first, gap_end) in enumerate(state.sequence.tracks):
        for first in (*range(0, gap_first, PAGE_TOKENS), *range(gap_end, length, PAGE_TOKENS)):
            count = min(PAGE_TOKENS, length - first)
            yield track, first, count, count * token_bytes


def _cache_bytes(state: SequenceState) -> int:
    return sum(run[3] for run in _runs(state)) + state.sequence.state.size


def _damaged(path: Path, fault: str) -> ModelFileError:
    return ModelFileError(f"the saved context {path} is damaged: {fault}. Save it again")

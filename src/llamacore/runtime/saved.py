"""Saved contexts. docs/saved-contexts.md gives the format."""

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
from numpy.typing import NDArray

from llamacore._core import PAGE_TOKENS
from llamacore.arguments import integer, one_of, token_ids
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.atomic import replacing
from llamacore.images.rows import ImageRow, Tile, tiles_in
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.sequence import CacheConfig, SequenceState, cache_types

_MAGIC = b"llamactx"
_VERSION = 2
_OPENING = struct.Struct("<8sIIQ")  # magic, version, the header's size, the file's size
_TILE = struct.Struct("<16sIIII")  # digest, rows, columns, attention, planes
_ATTENTIONS = ("causal", "sliding", "all")
_DIGEST_BYTES = 32
_LONGEST_HEADER = 1 << 16
_LONGEST_NAME = 200
_CHUNK_BYTES = 1 << 20
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attn_factor": 0}
_NO_LONGROPE = 2**31 - 1  # the short context of a model without LongRoPE


def save(runtime: Runtime, state: SequenceState, path: Path) -> None:
    """`state` is a fork that nothing else uses."""
    state.adapt(None)  # the file could not name an adapter, so only the tokens remain
    sequence = state.sequence
    header = {
        "model": runtime.name[:_LONGEST_NAME],
        "fingerprint": runtime.fingerprints[0],
        "size": state.config.size,
        "keep": state.config.keep,
        "cache_type": state.config.types,
        "overflow": "shift" if state.shifts else "error",
        "tokens": len(state.tokens),
        "forgotten": state.forgotten,
        "cached": len(sequence),
        "gap_end": sequence.page_tables[0][3],
        "sliding_gap_end": sequence.page_tables[-1][3],
    }
    text, tokens = json.dumps(header).encode(), np.array([max(t, -1) for t in state.tokens], "<i4").tobytes()
    tiles = [part for _, tile in tiles_in(state.tokens) for part in _tile_parts(state, tile)]
    size = _OPENING.size + len(text) + len(tokens) + _cache_bytes(state) + 2 * _DIGEST_BYTES
    size += sum(part.nbytes for part in tiles)
    with replacing(path, size) as partial, partial.open("wb") as file:
        front = _OPENING.pack(_MAGIC, _VERSION, len(text), size) + text
        file.write(front + hashlib.sha256(front).digest() + tokens)
        digest = hashlib.sha256(tokens)
        pages = (state.engine.core.read_positions(sequence, *run[:3]) for run in _runs(state))
        for data in chain(tiles, pages, [state.engine.core.read_state(sequence)]):
            digest.update(data.data)
            file.write(data.data)
        file.write(digest.digest())


def _tile_parts(state: SequenceState, tile: Tile) -> tuple[NDArray[Any], NDArray[Any]]:
    rows = state.engine.lock.hold(tile.encode)
    facts = tile.count, tile.columns, _ATTENTIONS.index(tile.attention), len(rows)
    header = _TILE.pack(tile.digest.to_bytes(16, "little"), *facts)
    return np.frombuffer(header, np.uint8), np.ascontiguousarray(rows, "<f4")


def load(runtime: Runtime, path: Path) -> SequenceState:
    with path.open("rb") as file:
        version, header, left = _read_header(file, path)
        try:
            if header["fingerprint"] not in runtime.fingerprints:
                raise ModelFileError(
                    f"{path} was saved with another model, {header['model']!r}, and this is {runtime.name!r} "
                    f"from {runtime.path}. Open the same weights in the same quantization"
                )
            return _read_state(file, runtime, version, header, left - _DIGEST_BYTES)
        except (KeyError, TypeError, ValueError) as error:
            if runtime.engine.closed:
                raise
            raise _damaged(path, str(error)) from None


def _read_header(file: IO[bytes], path: Path) -> tuple[int, Any, int]:
    """The version, the header, and the number of bytes after it."""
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
        return version, json.loads(text), size - file.tell()
    except (ValueError, RecursionError):
        raise _damaged(path, "its header is not JSON") from None


def _read_state(file: IO[bytes], runtime: Runtime, version: int, header: Any, left: int) -> SequenceState:
    size = integer("size", header["size"], 1)
    config = CacheConfig(
        size, integer("keep", header["keep"], 0, size - 1), cache_types(header["cache_type"])
    )
    shifts = one_of("overflow", header["overflow"], ("shift", "error")) == "shift"
    count = integer("tokens", header["tokens"], 0, left // 4)

    state = SequenceState(runtime.engine, config, shifts=shifts)
    state.shares = False  # another processor's KV cache has other bits, so it stays out of the prefix cache
    tokens = file.read(4 * count)
    state.tokens = np.frombuffer(tokens, "<i4").tolist()
    state.forgotten = integer("forgotten", header.get("forgotten", 0), 0)
    digest, left = hashlib.sha256(tokens), left - len(tokens)
    for chunk in _restore_tiles(file, runtime, state.tokens, left):
        digest.update(chunk)
        left -= len(chunk)
    state.seek(state.tokens, count)
    is_same_file = header["fingerprint"] == runtime.fingerprints[0]
    if _version_1_holds(runtime, state) if version == 1 else is_same_file:
        chunks = _restore_cache(file, runtime, state, header, left)
    else:  # the next call computes the KV cache from the tokens
        chunks = (file.read(min(_CHUNK_BYTES, left - done)) for done in range(0, left, _CHUNK_BYTES))
    for chunk in chunks:
        digest.update(chunk)
    if file.read() != digest.digest():
        raise ValueError("its content does not match its checksum")
    token_ids("it", [each for each in state.tokens if not isinstance(each, ImageRow)], runtime.vocab_size)
    return state


def _restore_tiles(file: IO[bytes], runtime: Runtime, tokens: list[int], most: int) -> Iterator[bytes]:
    """Replace each -1 among the tokens by its row, from at most `most` bytes, which are yielded."""
    width = runtime.engine.traits.width
    for at in (at for at, token in enumerate(tokens) if token == -1 and not isinstance(token, ImageRow)):
        yield (header := file.read(_TILE.size))
        digest, count, columns, attention, planes = _TILE.unpack(header.ljust(_TILE.size, b"\0"))
        size = 4 * planes * count * width
        most -= _TILE.size + size
        is_sound = size and most >= 0 and 0 < columns <= count and attention < len(_ATTENTIONS)
        if not is_sound or tokens[at : at + count] != [-1] * count:
            raise ValueError("an image does not agree with its tokens")
        yield (data := file.read(size))
        rows = np.frombuffer(data, "<f4").reshape(planes, count, width)
        number, model = int.from_bytes(digest, "little"), runtime.fingerprints[0]
        tokens[at : at + count] = Tile(number, count, columns, _ATTENTIONS[attention], model, rows).rows()


def _restore_cache(
    file: IO[bytes], runtime: Runtime, state: SequenceState, header: Any, size: int
) -> Iterator[bytes]:
    """Fill the sequence from the next `size` bytes, and yield them for the checksum."""
    cached = integer("cached", header["cached"], 0, len(state.tokens))
    gap_ends = integer("gap_end", header["gap_end"], 0), integer("gap", header.get("sliding_gap_end", 0), 0)
    runtime.scheduler.allocate(lambda: state.sequence.restore(cached, gap_ends))
    if _cache_bytes(state) != size or state.position > len(state.tokens):
        raise ValueError("its size does not agree with its header")
    for table, first, positions, length in _runs(state):
        yield (data := file.read(length))
        state.engine.core.write_positions(
            state.sequence, table, first, positions, np.frombuffer(data, np.uint8)
        )
    yield (data := file.read(state.sequence.state_bytes))
    state.engine.core.write_state(state.sequence, np.frombuffer(data, np.uint8))


def _version_1_holds(runtime: Runtime, state: SequenceState) -> bool:
    """Whether the release that wrote version 1 computed this KV cache as we do, and laid it out the same."""
    architecture = runtime.metadata["general.architecture"]
    keys = {key.removeprefix(f"{architecture}."): value for key, value in runtime.metadata.items()}
    size, short_context = state.config.size, runtime.engine.traits.short_context
    window = keys.get("attention.sliding_window", 0)
    yarn = {"rope.scaling.yarn_truncate": architecture != "gpt-oss"} | keys
    faults = (
        # It ignored these families' sliding windows. A window for only some layers also changes the layout.
        architecture in ("llama", "phi3", "qwen2", "qwen3", "qwen3moe")
        and window > 0
        and (window < min(size, len(state.tokens)) or "attention.sliding_window_pattern" in keys),
        # It gave YaRN the usual settings, whatever the file said.
        keys.get("rope.scaling.type") == "yarn"
        and any(yarn.get(f"rope.scaling.yarn_{key}", usual) != usual for key, usual in _USUAL_YARN.items()),
        # It chose LongRoPE's factors by the context's size, and had no default for their magnitude.
        short_context < _NO_LONGROPE
        and (state.long_rope != (size > short_context) or "rope.scaling.attn_factor" not in keys),
        # It gave other converters' files the tanh form of GELU.
        architecture in ("falcon", "mpt") and not keys.keys() & {"gelu_exact", "vocab_size"},
        # It did not read these keys.
        keys.keys() & {"rope.global.freq_base", "rope.local.freq_base"},
        architecture == "gemma4" and "attention.scale" in keys,
    )
    return not any(faults)


def _runs(state: SequenceState) -> Iterator[tuple[int, int, int, int]]:
    """The positions that the file holds: each run's page table, first, count and bytes."""
    length = len(state.sequence)
    for table, (token_bytes, _, gap_first, gap_end) in enumerate(state.sequence.page_tables):
        for first in (*range(0, gap_first, PAGE_TOKENS), *range(gap_end, length, PAGE_TOKENS)):
            count = min(PAGE_TOKENS, length - first)
            yield table, first, count, count * token_bytes


def _cache_bytes(state: SequenceState) -> int:
    return sum(run[3] for run in _runs(state)) + state.sequence.state_bytes


def _damaged(path: Path, fault: str) -> ModelFileError:
    return ModelFileError(f"the saved context {path} is damaged: {fault}. Save it again")

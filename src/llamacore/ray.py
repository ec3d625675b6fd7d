"""Actors for Ray Data's `map_batches`, with one model in each worker. They need the `ray` extra."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import json
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacore import Completion, DeviceWarning, LlamacoreError, Model, Request, Sampler, devices, system_info

try:
    _ray = importlib.import_module("ray")  # by name, so that types are checked alike with and without it
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        "llamacore.ray needs Ray. Install llamacore with its `ray` extra, or run: pip install 'ray[data]'",
        name="ray",
    ) from None

__all__ = ["Embed", "Generate"]

_Batch: TypeAlias = Mapping[str, NDArray[Any]]

_LOGPROBS = ("logprobs", "prompt_logprobs")
_ROW_ERRORS = (LlamacoreError, TypeError, ValueError)


class _Actor:
    def __init__(self, source: str | os.PathLike[str], **arguments: Any) -> None:
        if _ray.is_initialized() and (context := _ray.get_runtime_context()).worker.mode == _ray.WORKER_MODE:
            if arguments.get("threads") is None:  # Ray counts hyperthreads, which would only cost time
                cpus = int(context.get_assigned_resources().get("CPU", 1))
                arguments["threads"] = max(1, min(cpus, system_info()["threads"]))
            if arguments.get("device", "auto") == "auto" and arguments.get("gpu_layers") != 0:
                arguments |= _reserved_gpu(context.get_accelerator_ids()["GPU"], arguments.get("gpu_layers"))
        arguments.setdefault("progress", False)
        self.model = Model(source, **arguments)


class Generate(_Actor):
    """Generates from each row's prompt. It is constructed with the arguments of `Model`."""

    def __call__(
        self,
        batch: _Batch,
        *,
        column: str = "prompt",
        output: str = "reply",
        key: str | None = None,
        image_column: str | None = None,
        **options: Any,
    ) -> dict[str, NDArray[Any]]:
        """The batch, with the text in `output` and the other results in columns named after it.

        `options` are those of `Model.generate`. A row's seed is a hash of `seed` and its value in the column
        `key`, or else its prompt, so a row that is run again gives the same text. With `image_column`, the
        prompt is a question about the row's image, or its list of images.
        """
        self._check(options)
        seed = options.get("seed", (options.get("sampler") or Sampler()).seed) or 0
        prompts = _values(batch, column)
        if image_column is not None:
            prompts = list(map(_question, prompts, _column(batch, image_column)))
        seeds = [_row_seed(seed, value) for value in (prompts if key is None else _values(batch, key))]
        requests = [Request(prompt, seed=seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        results = self.model.generate_many(requests, return_exceptions=True, **options)

        rows = [
            _texts_of(each) if isinstance(each, Completion) else {"_error": _why(each)} for each in results
        ]
        suffixes = ["", "_finish_reason", "_reasoning", "_error"]
        suffixes += ["_tool_calls"] if options.get("tools") else []
        suffixes += [f"_{name}" for name in _LOGPROBS if options.get(name) is not None]
        added = {output + end: np.array([row.get(end, "") for row in rows], object) for end in suffixes}
        return _joined(batch, added | {f"{output}_seed": np.array(seeds, np.int64)})

    def _check(self, options: Mapping[str, Any]) -> None:
        """An option that suits neither a text nor messages is the job's error, and not each row's."""
        with suppress(ValueError):
            return self.model.stream("a", **options).close()
        return self.model.stream([{"role": "user", "content": "a"}], **options).close()


class Embed(_Actor):
    """Embeds each row's text. It is constructed with the arguments of `Model`."""

    def __call__(
        self, batch: _Batch, *, column: str = "text", output: str = "embedding", **options: Any
    ) -> dict[str, NDArray[Any]]:
        """The batch, with the vectors in `output`. `options` are those of `Model.embed`.

        A row that fails gets a vector of NaN, and the cause in the column `{output}_error`.
        """
        width = self.model.embed([], **options).shape[1]  # a wrong option fails here, for the whole job
        texts = _values(batch, column)
        errors = np.full(len(texts), "", object)
        try:
            vectors = self.model.embed(texts, **options)
        except _ROW_ERRORS:
            vectors = np.full((len(texts), width), np.nan, np.float32)
            for index, text in enumerate(texts):
                try:
                    vectors[index] = self.model.embed([text], **options)[0]
                except _ROW_ERRORS as error:
                    errors[index] = _why(error)
        return _joined(batch, {output: vectors, f"{output}_error": errors})


def _reserved_gpu(ids: list[str], layers: int | None) -> dict[str, Any]:
    """The arguments that keep a model to the GPUs with these Ray ids.

    Ray hides the other GPUs with variables such as CUDA_VISIBLE_DEVICES, which only some drivers obey.
    """
    problem = f"gpu_layers={layers}, but this worker reserved no GPU. Give it num_gpus" if layers else None
    if ids:
        if os.environ.get("LLAMACORE_GPU") == "0":
            return {}
        found = [device for device in devices() if device.is_gpu]
        gpus = [device for device in found if device.driver == found[0].driver]  # two may list one GPU
        if len(gpus) <= len(ids):  # the driver shows no others
            return {}
        # `devices` puts the best first, which is the driver's own order only among equal GPUs.
        by_id = {str(index): gpu for index, gpu in enumerate(gpus)}
        if ids[0] in by_id and len({(gpu.name, gpu.memory) for gpu in gpus}) == 1:
            return {"device": by_id[ids[0]].id}
        problem = f"cannot tell which of {', '.join(map(str, gpus))} is Ray's GPU {ids[0]}. Name a device"
    if problem:
        warnings.warn(f"{problem}: running on the CPU", DeviceWarning, stacklevel=3)
    return {"device": "cpu", "gpu_layers": None}


def _question(text: Any, images: Any) -> list[dict[str, Any]]:
    if isinstance(images, np.ndarray) and (images.dtype == object or images.ndim in (1, 4)):
        images = list(images)
    images = images if isinstance(images, list) else [] if images is None else [images]
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def _values(batch: _Batch, column: str) -> list[Any]:
    return [_plain(value) for value in _column(batch, column)]


def _column(batch: _Batch, column: str) -> NDArray[Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch must be a dict of arrays, not {type(batch).__name__}. Use batch_format='numpy'"
        )
    if column not in batch:
        raise ValueError(f"there is no column {column!r}, only {list(batch)}. Name one of them in fn_kwargs")
    return batch[column]


def _plain(value: Any) -> Any:
    """A value in Python's own types, without the traces that the other rows of its block leave in it."""
    if isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype != object:  # an image
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):  # Arrow gives each message the fields of all, as nulls
        return {name: _plain(item) for name, item in value.items() if item is not None or name == "content"}
    if isinstance(value, float) and value.is_integer():  # one null turns a column's integers into floats
        return int(value)
    return value


def _row_seed(seed: int, value: Any) -> int:
    text = json.dumps([int(seed), value], sort_keys=True, default=_spelled)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "little")


def _spelled(value: Any) -> str:
    """An image counts by its pixels: its `str` would hold an address, or leave most of them out."""
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)


def _texts_of(completion: Completion) -> dict[str, str]:
    """By their columns' suffixes. With no nulls and no nesting, every block has the same schema."""
    calls = [
        {"id": call.id, "name": call.name, "arguments": call.arguments} for call in completion.tool_calls
    ]
    return {
        "": completion.text,
        "_finish_reason": completion.finish_reason,
        "_reasoning": completion.reasoning or "",
        "_tool_calls": json.dumps(calls),
    } | {
        f"_{name}": json.dumps([dataclasses.asdict(token) for token in getattr(completion, name) or ()])
        for name in _LOGPROBS
    }


def _why(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


def _joined(batch: _Batch, added: _Batch) -> dict[str, NDArray[Any]]:
    if taken := [name for name in added if name in batch]:
        raise ValueError(f"there is already a column {taken[0]!r}. Give another `output` in fn_kwargs")
    return {**batch, **added}

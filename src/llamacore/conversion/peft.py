"""From a PEFT LoRA adapter to a GGUF one.

A matrix's change has to be renamed, split and reordered just as the matrix was. So the model's family
converts a stand-in for its checkpoint, in which each adapted matrix is a product of two factors.
"""

import math
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from llamacore.conversion.families import Family
from llamacore.conversion.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Json, Snapshot, parsing, read_json
from llamacore.conversion.weights import Weight, Weights
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.writer import Rows, Tensor, write_gguf

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:A\.weight|(?P<table>embedding_)A)")
_MERGE = "Merge it into its base model with peft's merge_and_unload(), and open the result"
# Settings with which an adapter is more than the base model plus B A.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # the others change the base


def convert_adapter(folder: Path, families: Iterable[Family], tensors: Container[str], out: Path) -> None:
    """Write the adapter in `folder` for a model of one of the `families`, with these `tensors`."""
    config = read_json(folder / ADAPTER_CONFIG)
    _check_plain(folder, config)
    with parsing(folder / ADAPTER_CONFIG):
        changes = _changes(folder, config)
    with parsing(folder / ADAPTER_WEIGHTS):
        attempts = [_StandIn(changes, family, tensors) for family in families]
    if not attempts:
        raise UnsupportedModelError(f"{folder} is a PEFT adapter, which this model cannot take. {_MERGE}")
    best = min(attempts, key=lambda attempt: (len(attempt.unplaced), len(attempt.misfits)))
    base = config.get("base_model_name_or_path") or "the model that it was trained on"
    if best.misfits:
        raise ModelFileError(f"{folder} does not fit this model: {best.misfits[0]}. Use it with {base}")
    for name in best.unplaced:  # B starts as zeros, and stays so in a part that training never ran
        if all(any(map(np.any, factor.chunks())) for factor in changes[name]):
            raise UnsupportedModelError(
                f"{folder} changes {name}, which the model lacks or llamacore cannot adapt. "
                f"Check that this is {base}. If so: {_MERGE}"
            )
    header = gguf.GGUFWriter(None, best.architecture)
    header.add_type("adapter")
    header.add_string("adapter.type", "lora")
    header.add_bool("adapter.lora.tied", False)
    write_gguf(out, header.kv_data[0], best.factors)


def _check_plain(folder: Path, config: Json) -> None:
    odd = [name for name in _VARIANTS if config.get(name)]
    odd += ["peft_type"] * (config.get("peft_type") != "LORA")
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if odd:
        raise UnsupportedModelError(
            f"{folder / ADAPTER_CONFIG} sets {odd[0]} to {config.get(odd[0])!r}, and llamacore runs only "
            f"plain LoRA. {_MERGE}"
        )


def _changes(folder: Path, config: Json) -> dict[str, tuple[Weight, Weight]]:
    """By the name of each adapted matrix, two factors whose product is its change."""
    weights, changes = Weights(Snapshot(folder), shards=[ADAPTER_WEIGHTS]), {}

    def factor(name: str) -> Weight:
        if len(shape := weights.shape(name)) != 2 or 0 in shape:
            raise UnsupportedModelError(f"{folder} has no matrix {name}. {_MERGE}")
        return weights.take(name, shape)

    for found in filter(None, map(_FACTOR.fullmatch, sorted(weights.unused))):
        a, b = factor(found[0]), factor("B".join(found[0].rsplit("A", 1)))
        scale = _scale(config, found["module"], a.shape[0])
        left, right = (a.transpose(), b.transpose()) if found["table"] else (b, a)
        changes[f"{found['module']}.weight"] = left.change(partial(np.multiply, scale)), right
    # peft saves an adapted embedding's own weights too, which training does not change.
    if whole := sorted(name for name in weights.unused if not name.endswith(".base_layer.weight")):
        raise UnsupportedModelError(
            f"{folder} has the tensor {whole[0]}, which is no factor of a LoRA matrix. Such tensors come "
            f"from modules_to_save, trained biases and trained or added tokens. {_MERGE}"
        )
    if not changes:
        raise ModelFileError(f"{folder} is an adapter without weights")
    return changes


def _scale(config: Json, module: str, rank: int) -> np.float32:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module)]
    except re.error as error:
        raise ValueError(f"alpha_pattern has a wrong regular expression: {error}") from None
    alpha = alphas[0] if alphas else config["lora_alpha"]
    return np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


@dataclass(frozen=True, kw_only=True)
class _Product(Weight):
    """A matrix's change. Rows are chosen in the `left` factor, and columns are changed in the `right`."""

    left: Weight
    right: Weight
    place: Callable[["_Product", str], None]

    def select(self, rows: Rows | slice) -> Weight:
        left = self.left.select(rows)
        return replace(self, left=left, shape=(left.shape[0], self.shape[1]))

    def transpose(self) -> Weight:
        """The factors are `[out, rank]` and `[rank, in]`, whichever way round the matrix is stored."""
        return replace(self, shape=self.shape[::-1])

    def change(self, function: Callable[[Rows], Rows]) -> Weight:
        return replace(self, right=self.right.change(function))

    def named(self, name: str) -> Tensor:
        self.place(self, name)
        return super().named(name)


class _StandIn(Weights):
    """A checkpoint that has whatever `family` takes, and notes where the adapted matrices go."""

    def __init__(
        self, changes: dict[str, tuple[Weight, Weight]], family: Family, tensors: Container[str]
    ) -> None:
        self._changes, self.unused, self.unplaced = changes, set(changes), dict.fromkeys(changes)
        self.architecture, self._tensors = family.architecture(), tensors
        self.factors: list[Tensor] = []
        self.misfits: list[str] = []
        family.tensors(self)

    def __contains__(self, name: str) -> bool:
        return name in self._changes

    def shape(self, name: str) -> tuple[int, ...]:
        return ()

    def take(
        self, name: str, shape: tuple[int, ...], dtypes: Container[str] = (), reshape: tuple[int, ...] = ()
    ) -> Weight:
        plain = Weight(name, reshape or shape, lambda _, rows: rows)  # which is never read
        if name not in self._changes or reshape:
            return plain
        left, right = self._changes[name]
        if (size := (left.shape[0], right.shape[1])) not in (shape, shape[::-1]):
            self.misfits.append(f"its {name} has the shape {size}, and the model's {shape}")
            return plain
        return _Product(name, shape, plain.read, left=left, right=right, place=self._place)

    def _place(self, change: _Product, name: str) -> None:
        if name not in self._tensors and name != "output.weight":  # a tied head has no tensor
            return
        left, right = change.left.change(_finite), change.right.change(_finite)
        a, b = (left, right.transpose()) if name == "token_embd.weight" else (right, left)
        self.factors += [a.named(f"{name}.lora_a"), b.named(f"{name}.lora_b")]
        self.unplaced.pop(change.origin, None)


def _finite(rows: Rows) -> Rows:
    if not np.isfinite(rows).all():
        raise ModelFileError("The adapter's weights hold a NaN or an infinity; use another checkpoint of it")
    return rows

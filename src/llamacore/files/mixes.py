"""Mixes: which type each tensor of a file gets."""

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType


@dataclass(frozen=True)
class Mix:
    label: LlamaFileType
    base: GGMLQuantizationType

    def type_of(self, name: str, shape: tuple[int, ...]) -> GGMLQuantizationType:
        """The type that the tensor `name`, of this numpy shape, is stored in."""
        if len(shape) < 2 or not name.endswith(".weight"):
            return GGMLQuantizationType.F32
        block_size, _ = GGML_QUANT_SIZES[self.base]
        return self.base if shape[-1] % block_size == 0 else GGMLQuantizationType.F16


_MIXES = {
    "F32": Mix(LlamaFileType.ALL_F32, GGMLQuantizationType.F32),
    "F16": Mix(LlamaFileType.MOSTLY_F16, GGMLQuantizationType.F16),
    "BF16": Mix(LlamaFileType.MOSTLY_BF16, GGMLQuantizationType.BF16),
    "Q8_0": Mix(LlamaFileType.MOSTLY_Q8_0, GGMLQuantizationType.Q8_0),
}


def find_mix(name: str) -> Mix:
    """The mix called `name`, in either case."""
    if not isinstance(name, str):
        raise TypeError(f"quantize must be the name of a mix, such as 'Q8_0', not {name!r}")
    if name.upper() not in _MIXES:
        raise ValueError(f"Cannot convert a checkpoint to {name!r}; choose one of {', '.join(_MIXES)}")
    return _MIXES[name.upper()]

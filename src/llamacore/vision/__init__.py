"""Images as a model takes them: resized, cut into patches, encoded, and framed by marker tokens."""

from llamacore import _core
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.vision.gemma import Gemma3, Gemma4, Gemma4Unified
from llamacore.vision.idefics3 import Idefics3
from llamacore.vision.pixtral import Pixtral
from llamacore.vision.projector import Projector, Run
from llamacore.vision.qwen import Qwen3, Qwen25

__all__ = ["Projector", "Run", "open_projector"]

_PROJECTORS: dict[str, type[Projector]] = {
    "gemma3": Gemma3,
    "gemma4uv": Gemma4Unified,
    "gemma4v": Gemma4,
    "idefics3": Idefics3,
    "pixtral": Pixtral,
    "qwen2.5vl_merger": Qwen25,
    "qwen3vl_merger": Qwen3,
}


def open_projector(file: _core.Gguf, name: object = "The mmproj file") -> Projector:
    """The projector of an mmproj file, from its header. Errors call the file `name`."""
    keys = file.metadata
    if keys.get("general.architecture") != "clip" or not keys.get("clip.has_vision_encoder"):
        raise ModelFileError(f"{name} holds no image encoder. Give the model's mmproj file")
    kind = keys.get("clip.projector_type", keys.get("clip.vision.projector_type"))
    if kind not in _PROJECTORS:
        raise UnsupportedModelError(
            f"{name} has the projector type {kind!r}, and llamacore runs: {', '.join(_PROJECTORS)}"
        )
    return _PROJECTORS[kind](file, name)

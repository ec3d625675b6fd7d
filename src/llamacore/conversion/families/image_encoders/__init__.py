"""The image encoders that `convert` knows, with llama.cpp's keys and tensor names."""

from llamacore.conversion.families.image_encoders.encoder import ImageEncoder
from llamacore.conversion.families.image_encoders.gemma4 import Gemma4, Gemma4Unified
from llamacore.conversion.families.image_encoders.pixtral import Pixtral
from llamacore.conversion.families.image_encoders.qwen import Qwen3, Qwen25
from llamacore.conversion.families.image_encoders.siglip import Gemma3, Idefics3

ENCODERS: dict[str, type[ImageEncoder]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "mistral3": Pixtral,
    "qwen2_5_vl": Qwen25,
    "qwen3_5": Qwen3,
    "qwen3_5_moe": Qwen3,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "smolvlm": Idefics3,
}

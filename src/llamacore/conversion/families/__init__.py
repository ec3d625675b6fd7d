"""The model families that `convert` knows, by the `model_type` of their config."""

from llamacore.conversion.families.bert import Bert, Roberta
from llamacore.conversion.families.family import Family
from llamacore.conversion.families.gemma import Gemma2, Gemma3
from llamacore.conversion.families.gemma4 import Gemma4, Gemma4Unified
from llamacore.conversion.families.gpt import Bloom, Falcon, Gpt2, Mpt
from llamacore.conversion.families.gpt_oss import GptOss
from llamacore.conversion.families.granite import Granite, Granite4, GraniteMoe
from llamacore.conversion.families.llama import Llama, Mistral, Mixtral, SmolLm3
from llamacore.conversion.families.muse import MuseGlimmer
from llamacore.conversion.families.phi3 import Phi3
from llamacore.conversion.families.qwen import Qwen2, Qwen3, Qwen3Moe
from llamacore.conversion.families.qwen35 import Qwen35, Qwen35Moe

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "bloom": Bloom,
    "falcon": Falcon,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": Granite4,
    "granitemoeshared": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "mpt": Mpt,
    "muse_glimmer": MuseGlimmer,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "roberta": Roberta,
    "smollm3": SmolLm3,
    "xlm-roberta": Roberta,
}

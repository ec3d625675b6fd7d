"""The model families that `convert` knows, by the `model_type` of their config."""

from llamacore.conversion.families.bert import Bert, Roberta
from llamacore.conversion.families.encoders import ModernBert, NomicBert
from llamacore.conversion.families.family import Family
from llamacore.conversion.families.gemma import Gemma2, Gemma3
from llamacore.conversion.families.gemma4 import Gemma4, Gemma4Unified
from llamacore.conversion.families.gemma4_assistant import Gemma4Assistant
from llamacore.conversion.families.glm import Glm4Moe
from llamacore.conversion.families.gpt import Bloom, Falcon, Gpt2, Mpt
from llamacore.conversion.families.gpt_oss import GptOss
from llamacore.conversion.families.granite import Granite, Granite4, GraniteMoe
from llamacore.conversion.families.llama import Llama, Mistral, Mistral3, Mixtral, SmolLm3
from llamacore.conversion.families.minimax import MiniMaxM2
from llamacore.conversion.families.muse import MuseGlimmer
from llamacore.conversion.families.phi3 import Phi3
from llamacore.conversion.families.qwen import Qwen2, Qwen3, Qwen3Moe
from llamacore.conversion.families.qwen35 import Qwen3Next, Qwen35, Qwen35Moe

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "bloom": Bloom,
    "falcon": Falcon,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_assistant": Gemma4Assistant,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_assistant": Gemma4Assistant,
    "gemma4_unified_text": Gemma4Unified,
    "glm4_moe": Glm4Moe,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": Granite4,
    "granitemoeshared": GraniteMoe,
    "llama": Llama,
    "minimax_m2": MiniMaxM2,
    "ministral": Mistral,
    "ministral3": Mistral3,
    "mistral": Mistral,
    "mistral3": Mistral3,
    "mixtral": Mixtral,
    "modernbert": ModernBert,
    "mpt": Mpt,
    "muse_glimmer": MuseGlimmer,
    "nomic_bert": NomicBert,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "roberta": Roberta,
    "smollm3": SmolLm3,
    "xlm-roberta": Roberta,
}

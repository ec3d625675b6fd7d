"""The model families that `convert` knows, by the `model_type` of their config."""

from llamacore.conversion.families.bert import Bert, Roberta
from llamacore.conversion.families.deepseek import DeepseekV2, DeepseekV3, Glm4MoeLite
from llamacore.conversion.families.encoders import ModernBert, NomicBert
from llamacore.conversion.families.family import Family
from llamacore.conversion.families.gemma import Gemma2, Gemma3
from llamacore.conversion.families.gemma4 import Gemma4, Gemma4Unified
from llamacore.conversion.families.gemma4_assistant import Gemma4Assistant
from llamacore.conversion.families.glm import Glm4Moe
from llamacore.conversion.families.gpt import Bloom, Falcon, Gpt2, Mpt
from llamacore.conversion.families.gpt_oss import GptOss
from llamacore.conversion.families.granite import Granite, GraniteMoe
from llamacore.conversion.families.lfm2 import Lfm2, Lfm2Moe
from llamacore.conversion.families.llama import Idefics3, Llama, Mistral, Mistral3, Mixtral, SmolLm3
from llamacore.conversion.families.mamba import GraniteHybrid, NemotronH
from llamacore.conversion.families.minimax import MiniMaxM2
from llamacore.conversion.families.muse import MuseGlimmer
from llamacore.conversion.families.phi3 import Phi3
from llamacore.conversion.families.qwen import Qwen2, Qwen2Vl, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from llamacore.conversion.families.qwen4 import Qwen4Exp
from llamacore.conversion.families.qwen35 import Qwen3Next, Qwen35, Qwen35Moe

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "bloom": Bloom,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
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
    "glm4_moe_lite": Glm4MoeLite,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "granitemoeshared": GraniteMoe,
    "idefics3": Idefics3,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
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
    "nemotron_h": NemotronH,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_5_vl": Qwen2Vl,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "qwen4_exp": Qwen4Exp,
    "qwen4_exp_text": Qwen4Exp,
    "roberta": Roberta,
    "smollm3": SmolLm3,
    "smolvlm": Idefics3,
    "xlm-roberta": Roberta,
}

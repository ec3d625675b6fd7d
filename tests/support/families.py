"""A small random checkpoint of each family, and transformers' results for it.

numpy makes the weights from a seed. `stored/` holds each checkpoint's config and tensor shapes as
transformers saves them, and a sample of transformers' logits, so most tests need no torch.
`python tests/support/store_families.py` makes those files again.
"""

import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mixer_families
import numpy as np
import pytest
from reference import error
from safetensors.numpy import load_file, save_file
from tiny_checkpoint import (
    BOS,
    BYTE_LEVEL,
    EOS,
    added_token,
    byte_level_tokenizer,
    edit,
    edit_weights,
    make_checkpoint,
)

import llamacore

WINDOW = 16
LENGTH = 72  # of the reference text
STORED = Path(__file__).with_name("stored")
# What encoders and rerankers are given.
QUERY, DOCUMENTS = "is it tea?", ["a cat sat on the mat, and then it went out.", "tea " * 25, "no"]
# The config of "nomic-bert" in the words of the publisher's own code.
NOMIC_CONFIG = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "vocab_size": 320}
NOMIC_CONFIG |= {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 96, "layer_norm_epsilon": 1e-12}
NOMIC_CONFIG |= {"n_positions": 8192, "max_trained_positions": 2048, "activation_function": "swiglu"}
NOMIC_CONFIG |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMIC_CONFIG |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False) | {"type_vocab_size": 2}
NOMIC_CONFIG |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False) | {"pad_token_id": 0}

_COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_LONG = {"max_position_embeddings": 512}
_DECODER = _LONG | {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_theta": 500.0},
}
_WIDE_HEADS = _DECODER | {"head_dim": 32}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
_QWEN35 = _WIDE_HEADS | {
    "num_hidden_layers": 4,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_GEMMA = _WIDE_HEADS | {"sliding_window": WINDOW}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _GEMMA | {
    "global_head_dim": 64,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 2000.0},
    },
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.2, 1.5, 2.5, 4.0, 7.0, 12.0],
}
# GGUF rounds the ends of YaRN's ramp, so these do too. The published gpt-oss models do not.
_GPT_OSS = _GEMMA | {"num_local_experts": 6, "num_experts_per_tok": 3, "rope_parameters": _YARN}
_SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}  # not a power of two, which ALiBi treats apart
_BERT = _LONG | {"intermediate_size": 96, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
_ROBERTA = {"max_position_embeddings": 514, "intermediate_size": 96, "pad_token_id": 1, "type_vocab_size": 1}
_GRANITE = _DECODER | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_GRANITE |= {"residual_multiplier": 0.4, "rms_norm_eps": 0.01}  # an epsilon that matters
_GRANITE4 = _GRANITE | {"layer_types": [_FULL, _FULL], "shared_intermediate_size": 64}
_GRANITE4 |= {"position_embedding_type": "rope"}
_MINISTRAL = _YARN | {"factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
_MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_HALF_ROPE = {"rope_theta": 500.0, "partial_rotary_factor": 0.5}
_TWO_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    _FULL: {"rope_type": "default", "rope_theta": 2000.0},
}
_MODERN_BERT = _LONG | {"intermediate_size": 96, "num_hidden_layers": 4, "local_attention": WINDOW}
_MODERN_BERT |= {"rope_parameters": _TWO_ROPES, "cls_token_id": BOS, "sep_token_id": EOS}
_NGRAM_HASH = {  # Qwen's integer tensors
    "layer_multipliers": [169724116640645, 67553936316917, 124963857798837],
    "ngram_heads_vocab_sizes": [53, 59, 61, 67],
    "ngram_heads_offsets": [0, 53, 112, 173],
}

_DECODERS = {
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4}),
    "falcon-7b": ("falcon", _LONG),
    "falcon-40b": ("falcon", _LONG | _SIX_HEADS | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "qwen2": ("qwen2", _DECODER | {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", _WIDE_HEADS | {"tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", _WIDE_HEADS | _EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", _QWEN35 | {"tie_word_embeddings": True}),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _QWEN35
        | _EXPERTS
        | {"num_hidden_layers": 3, "shared_expert_intermediate_size": 64, "full_attention_interval": 2},
    ),
    "gemma2": (
        "gemma2",
        _GEMMA
        | {"num_hidden_layers": 3, "query_pre_attn_scalar": 24}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 48}
        | {
            "rope_parameters": {
                _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
                _FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 2000.0},
            }
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 3, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4 | {"attention_k_eq_v": True}),
    "phi3": ("phi3", _DECODER | {"original_max_position_embeddings": 512}),
    # The text is longer than the original length, so it needs both sets of factors.
    "phi3-longrope": (
        "phi3",
        _DECODER | {"original_max_position_embeddings": 32, "rope_parameters": _LONGROPE},
    ),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", _GPT_OSS),
    "gpt2": ("gpt2", _LONG),
    "mpt": ("mpt", _SIX_HEADS | {"max_seq_len": 512, "attn_config": {"clip_qkv": 2.0}}),
    "bloom": ("bloom", _SIX_HEADS),
    "smollm3": ("smollm3", _DECODER | {"num_hidden_layers": 4}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 4}),
    "muse-glimmer": (
        "muse_glimmer",
        _GEMMA
        | {"num_hidden_layers": 4, "qk_scale_factor": 1.3}
        | {"output_multiplier": 1.5, "final_logit_softcapping": 5.0},
    ),
    "mistral3": ("ministral3", _WIDE_HEADS | {"rope_parameters": _MINISTRAL}),
    "qwen3next": (
        "qwen3_next",
        _QWEN35
        | _EXPERTS
        | {"rope_parameters": _HALF_ROPE, "num_hidden_layers": 2, "shared_expert_intermediate_size": 64}
        | {"layer_types": ["linear_attention", _FULL]},
    ),
    "glm4moe": (
        "glm4_moe",
        _WIDE_HEADS
        | {"rope_parameters": _HALF_ROPE, "attention_bias": True, "use_qk_norm": True, "num_mtp_layers": 0}
        | {
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "n_shared_experts": 2,
        }
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5},
    ),
    "minimax-m2": (
        "minimax_m2",
        _WIDE_HEADS | {"rope_parameters": _HALF_ROPE, "num_local_experts": 6, "num_experts_per_tok": 2},
    ),
    "qwen4exp": (
        "qwen4_exp_text",
        _QWEN35
        | {
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        }
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", _FULL]}
        | {"hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
        | {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 32}
        | {"indexer_budget": 16, "indexer_compress_ratio": 4}
        | {"ple_layer_ids": [2], "heads_per_ngram": 2, "eos_token_id": 100}
        | {"ngram_vocab_size_base": 50, "split_ngram_parts": 2},
    ),
} | mixer_families.DECODERS
_ENCODERS = {
    "bert": ("bert", _BERT),
    "bert-sentence": ("bert", _BERT),  # with the files of sentence-transformers, for mean pooling
    "roberta": ("roberta", _ROBERTA),
    "nomic-bert": ("nomic_bert", _BERT | {"max_position_embeddings": 2048}),
    "modern-bert": ("modernbert", _MODERN_BERT),
    "gemma-embedding": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "layer_types": [_SLIDING, _SLIDING, _FULL], "query_pre_attn_scalar": 32}
        | {"use_bidirectional_attention": True, "rope_parameters": _TWO_ROPES},
    ),
}
_RERANKERS = {
    "bert-cross": ("bert", _BERT | {"num_labels": 1}),
    "xlm-roberta-cross": ("xlm-roberta", _ROBERTA | {"num_labels": 1}),
    "modern-bert-cross": ("modernbert", _MODERN_BERT | {"num_labels": 1, "classifier_pooling": "mean"}),
}
DECODERS, ENCODERS, RERANKERS = list(_DECODERS), list(_ENCODERS), list(_RERANKERS)
FAMILIES = DECODERS + ENCODERS + RERANKERS

# Between them, these have every kind of block and every operation. They run on each instruction set and
# device, and the other families on one.
REPRESENTATIVES = [
    "gemma2",  # sliding windows, soft caps and GELU
    "gemma4",  # a shared KV cache and per-layer embeddings
    "gemma4-moe",  # experts beside a dense FFN
    "qwen35moe",  # the delta net, gated attention and a shared expert
    "gpt-oss-mxfp4",  # attention sinks, YaRN, and quantized experts with biases
    "falcon-40b",  # attention and the FFN in parallel
    "gpt2",  # learned positions and LayerNorm
    "mpt",  # ALiBi and clamped projections
    *mixer_families.REPRESENTATIVES,
]

# A family with other settings.
_VARIANTS = {
    "falcon-one-norm": ("falcon-40b", {"num_ln_in_parallel_attn": 1}),
    "gemma2-layer-types": ("gemma2", {"layer_types": [_FULL, _SLIDING, _SLIDING]}),
    "gemma3-pattern": ("gemma3", {"sliding_window_pattern": 2, "final_logit_softcapping": 4.0}),
    "qwen35-layer-types": ("qwen35", {"layer_types": ["linear_attention", _FULL, _FULL, "linear_attention"]}),
    "qwen35-odd-sizes": (
        "qwen35",
        {"linear_key_head_dim": 40, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 3},
    ),
} | mixer_families.VARIANTS
# Other model types that give one of the families.
_KINDS = {
    "granite4": ("granitemoehybrid", _GRANITE4 | {"num_local_experts": 0}),
    "granite4-moe": ("granitemoehybrid", _GRANITE4 | {"num_local_experts": 2}),
} | mixer_families.KINDS
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# These are checkpoints of tiny_checkpoint.py, in bfloat16 and with the older spelling of RoPE's settings.
_LLAMAS = {
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 1},
    "llama-linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama-yarn": {"rope_scaling": _SCALED | {"rope_type": "yarn"}},
    "llama-llama3": {"rope_scaling": _LLAMA3, "rope_theta": 500000.0},
}
VARIANTS = [*_LLAMAS, *_VARIANTS, *_KINDS]

# Texts in which no router comes close to a tie, where rounding would pick another expert.
_TEXT_SEEDS = {
    "mixtral": 115,
    "qwen3moe": 277,
    "qwen35moe": 192,
    "gemma4-moe": 64,
    "gpt-oss": 21,
    "gpt-oss-mxfp4": 33,
    "granitemoe": 4,
    "qwen4exp": 2,
    "qwen3next": 118,
    "glm4moe": 72,
    "minimax-m2": 71,
} | mixer_families.TEXT_SEEDS


@dataclass(frozen=True)
class Converted:
    name: str
    folder: Path
    path: Path  # the F32 GGUF file
    tokens: list[int]

    @cached_property
    def model(self):
        """transformers' own, in float32. Without torch, this skips the test."""
        return load(self.name, self.folder)

    @cached_property
    def expected(self):
        """`model`'s logits or hidden states by token; of a reranker, its score with all segments 0."""
        return run(self.model, self.tokens)

    @cached_property
    def stored(self):
        """A decoder's `sample` of `expected`, an encoder's mean states, or a reranker's scores."""
        return _read_stored(self.name)["results"]

    def error(self, logits):
        """How far a decoder's logits for all of `tokens` are from the stored ones."""
        return error(sample(logits), self.stored)


def sample(logits):
    """16 logits of each position. The columns move along, so that every token of the vocabulary is there."""
    logits = np.asarray(logits)
    columns = np.arange(len(logits) * 16).reshape(-1, 16) % logits.shape[1]
    return np.take_along_axis(logits, columns, 1)


def convert_family(name, folder, **changes):
    """With `changes` to the config, this needs torch, and only `expected` holds."""
    write_checkpoint(name, folder, **changes)
    # Ids from 5 on are plain text in each tokenizer here. RoBERTa gives its padding token no position.
    rng = np.random.default_rng(_TEXT_SEEDS.get(name, 0))
    tokens = rng.integers(5, 256, 200 if name in _LLAMAS else LENGTH).tolist()
    path = llamacore.convert(folder, folder.with_suffix(".gguf"), quantize="F32")
    return Converted(name, folder, path, tokens)


def run(model, tokens, **inputs):
    """The model's logits, or an encoder's last hidden states."""
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        tensors = {key: torch.tensor([value]) for key, value in (inputs | {"input_ids": tokens}).items()}
        return model(**tensors)[0][0].numpy()


def settings_of(name):
    if name in _LLAMAS:
        return "llama", _LLAMAS[name]
    base, changes = _VARIANTS.get(name, (name, {}))
    kind, settings = (_DECODERS | _ENCODERS | _RERANKERS | _KINDS)[base]
    return kind, _COMMON | settings | changes


def make_config(name, **changes):
    transformers = pytest.importorskip("transformers")
    kind, settings = settings_of(name)
    settings = json.loads(json.dumps(settings | changes))
    if kind == "muse_glimmer":  # transformers has its head only in the model with vision
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        settings = {"text_config": settings, "vision_config": vision, "projector_hidden_size": 16}
        settings["out_hidden_size"] = 64
    return transformers.AutoConfig.for_model(kind, **settings)


def _auto_class(name):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    if settings_of(name)[0] == "muse_glimmer":
        return transformers.AutoModelForImageTextToText
    if name in RERANKERS:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM


def make_layout(name, **changes):
    """What transformers saves: its JSON files, and each tensor's shape and whether it starts as ones."""
    if name in _LLAMAS:
        return {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _auto_class(name).from_config(make_config(name, **changes)).save_pretrained(folder)
        return {
            "files": {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))},
            "tensors": {key: [w.shape, bool((w == 1).all())] for key, w in weights_of(folder).items()},
        }


def _read_stored(name):
    with np.load(STORED / f"{name}.npz") as file:
        stored = dict(file)
    assert stored["settings"].item() == json.dumps(settings_of(name)), "run tests/support/store_families.py"
    return stored


def write_checkpoint(name, folder, **changes):
    if name in _LLAMAS:
        return make_checkpoint(folder, **_LLAMAS[name] | changes)
    layout = make_layout(name, **changes) if changes else json.loads(_read_stored(name)["layout"].item())
    folder.mkdir(parents=True, exist_ok=True)
    for file, fields in layout["files"].items():
        (folder / file).write_text(json.dumps(fields))
    kind = layout["files"]["config.json"]["model_type"]
    weights = _random_weights(kind, layout["tensors"])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _add_tokenizer(kind, folder)
    if name.endswith("mxfp4"):
        edit_weights(folder, _random_mxfp4(weights))
        edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    if name == "gemma-embedding":
        _add_frame(folder)
    if name == "bert-sentence":
        add_sentence_files(folder)
    return folder


def make(name, folder, **changes):
    """Writes the checkpoint, and gives its folder and transformers' model."""
    return folder, load(name, write_checkpoint(name, folder, **changes))


def load(name, folder):
    """The checkpoint as transformers reads it, in float32. Only the eager attention applies soft caps."""
    auto, options = _auto_class(name), {"dtype": "float32", "attn_implementation": "eager"}
    if not name.endswith("mxfp4"):
        return auto.from_pretrained(folder, **options)
    # `from_pretrained` wants a GPU's libraries for these weights, so this calls its decoder directly.
    import torch
    from transformers import AutoConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    state = {key: torch.from_numpy(w) for key, w in weights_of(folder).items()}
    for key in [key.removesuffix("_blocks") for key in state if key.endswith("_blocks")]:
        state[key] = convert_moe_packed_tensors(state.pop(f"{key}_blocks"), state.pop(f"{key}_scales"))
    model = auto.from_config(config, **options).eval()
    model.load_state_dict(state)
    return model


def save(model, folder, **options):
    """The model as transformers saves it, and a tokenizer."""
    model.save_pretrained(folder, **options)
    _add_tokenizer(model.config.model_type, folder)
    return folder


def _add_tokenizer(kind, folder):
    if kind in ("bert", "nomic_bert"):
        edit(folder / "tokenizer.json", **_wordpiece_tokenizer())
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
        edit(folder / "tokenizer_config.json", do_lower_case=True, **roles)
        return
    edit(folder / "tokenizer.json", **byte_level_tokenizer())
    edit(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>")
    if "roberta" in kind:
        frame = {"type": "RobertaProcessing", "cls": ["<bos>", BOS], "sep": ["<eos>", EOS]}
        edit(folder / "tokenizer.json", post_processor=BYTE_LEVEL | frame)
        edit(folder / "tokenizer_config.json", sep_token="<eos>")
    if kind == "modernbert":
        _add_frame(folder)


def _add_frame(folder):
    """Every text gets a BOS and an EOS."""
    frame = {"type": "BertProcessing", "cls": ["<bos>", BOS], "sep": ["<eos>", EOS]}
    edit(folder / "tokenizer.json", post_processor=frame)
    edit(folder / "tokenizer_config.json", sep_token="<eos>")


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def add_sentence_files(folder, mode="mean_tokens", modules=("Transformer", "Pooling", "Normalize")):
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {
        "word_embedding_dimension": 64,
        "pooling_mode_mean_tokens": False,
        f"pooling_mode_{mode}": True,
    }
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    edit(folder / "sentence_bert_config.json", max_seq_length=128, do_lower_case=False)


def add_dense_modules(folder):
    """EmbeddingGemma's modules. Returns the product of the two matrices."""
    add_sentence_files(folder, modules=("Transformer", "Pooling", "Dense", "Dense", "Normalize"))
    rng, product = np.random.default_rng(0), np.eye(64)
    for module, shape in (("2_Dense", (96, 64)), ("3_Dense", (64, 96))):
        (folder / module).mkdir()
        sizes = {"out_features": shape[0], "in_features": shape[1], "bias": False}
        edit(folder / module / "config.json", activation_function="torch.nn.modules.linear.Identity", **sizes)
        weight = np.float32(rng.normal(0, 0.125, shape))
        save_file({"linear.weight": weight}, folder / module / "model.safetensors")
        product = weight @ product
    return product


def _random_weights(kind, tensors):
    """Outputs and attention scores of about size 1, and norms and biases well away from their defaults."""
    rng, weights = np.random.default_rng(0), {}
    for name, (shape, ones) in sorted(tensors.items()):
        if part := _NGRAM_HASH.get(name.rpartition(".")[2]):
            weights[name] = np.array(part)
            continue
        if len(shape) == 1:
            mean = -2 if "A_log" in name else float(ones)
            spread = 1 if "A_log" in name or "sinks" in name else 0.2
        else:
            mean, spread = 0, 0.5 if "conv1d" in name else 0.125
        values = rng.normal(mean, spread, shape)
        if kind == "gemma4_text" and "q_norm" in name:
            values /= 6  # its scores have no other scale
        if name.endswith("router.scale"):
            values *= 8  # Gemma 4 divides by the root of the width
        if kind == "gpt_oss" and "experts" in name:
            values *= 3 if "gate_up" in name else 1 / 4  # so that the clamp at 7 matters
        weights[name] = np.float32(values)
    return weights


def _random_mxfp4(weights):
    """The changes to a checkpoint that give its experts random MXFP4 weights."""
    rng, changes = np.random.default_rng(0), {}
    for stem in [name.removesuffix("gate_up_proj") for name in weights if name.endswith("gate_up_proj")]:
        for name, exponent in [(f"{stem}gate_up_proj", 123), (f"{stem}down_proj", 119)]:
            experts, columns, rows = weights[name].shape
            blocks = rng.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
            scales = rng.integers(0, 3, blocks.shape[:-1], np.uint8) + exponent
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    return changes


def _wordpiece_tokenizer():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    pairs = [first + second for first in "aeiout" for second in letters[:26]]
    texts = [*specials, *letters, *(f"##{c}" for c in letters), *".,!?'-:;()", *pairs]
    texts += [f"##{pair}" for pair in pairs[:64]]
    return {
        "version": "1.0",
        "added_tokens": [added_token(index, text) for index, text in enumerate(specials)],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None}
        | dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {text: index for index, text in enumerate(texts)},
        },
    }

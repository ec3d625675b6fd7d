"""gpt-oss, with its experts as floats or in MXFP4."""

from collections.abc import Iterator

import numpy as np

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.experts import EXPERT_ALIASES, Experts
from llamacore.conversion.weights import Scope
from llamacore.formats.writer import Rows, Tensor

_BLOCK = 32
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(Decoder):
    arch = "gpt-oss"
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_parameters": _YARN,
        "num_experts_per_tok": 4,
        "attention_bias": True,
    }
    aliases = EXPERT_ALIASES
    only = {"attention_bias": (True,), "swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
    quantization = "mxfp4"
    yarn_truncates = False
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}

    def describe(self) -> None:
        super().describe()
        self.add_window(self.layers_of("sliding_attention", self.periodic(2)), self.periodic(2))
        self._experts = Experts(self, "intermediate_size")

    def ends(self, top: Scope, model: Scope) -> None:
        self.tables(top, model, "embed_tokens", always_output=True)
        self.norm(model, "norm", "output_norm", self.width)

    def attention(self, at: Scope, index: int) -> None:
        super().attention(at, index)
        at.put("attn_sinks.weight", at.take("self_attn.sinks", self.heads))

    def feed_forward(self, at: Scope, index: int) -> None:
        self._experts.router(at, "mlp.router", bias=True)
        at = at.within("mlp.experts.")
        # The rows of the gate and of the up matrix alternate.
        self._stack(at, "gate_up_proj", "gate", (2 * self.inner, self.width), np.s_[0::2])
        self._stack(at, "gate_up_proj", "up", (2 * self.inner, self.width), np.s_[1::2])
        self._stack(at, "down_proj", "down", (self.width, self.inner), np.s_[:])

    def _stack(self, at: Scope, old: str, role: str, shape: tuple[int, int], rows: slice) -> None:
        experts, (height, width), new = self._experts.count, shape, f"ffn_{role}_exps"
        at.put(f"{new}.bias", at.take(f"{old}_bias", experts, height).transpose().select(rows).transpose())
        if f"{old}_blocks" not in at:
            weight = at.take(old, experts, width, height)
            at.put(f"{new}.weight", weight.transpose().select(rows))
            return
        if width % _BLOCK:
            raise self.unsupported(f"has experts of {width} columns", f"packs them in blocks of {_BLOCK}")
        grid = (experts, height, width // _BLOCK)
        flat = (experts, height, width // 2)
        codes = at.take(f"{old}_blocks", *grid, _BLOCK // 2, packed=True, reshape=flat)
        scales = at.take(f"{old}_scales", *grid, packed=True)
        chosen = np.arange(height)[rows]

        def chunks() -> Iterator[Rows]:
            for expert in range(experts):
                yield _repack(codes.read(expert, chosen), scales.read(expert, chosen))

        full_shape = (experts, len(chosen), width)
        at.tensors.append(Tensor(f"{at.new}{new}.weight", full_shape, chunks, codes.origin, "MXFP4"))


def _repack(codes: Rows, scales: Rows) -> Rows:
    """A checkpoint's byte j holds the weights 2j and 2j + 1. GGUF's holds j and j + 16, after the scale."""
    pairs = codes.reshape(*scales.shape, _BLOCK // 2)
    first, second = pairs[..., : _BLOCK // 4], pairs[..., _BLOCK // 4 :]
    blocks = np.empty((*scales.shape, 1 + _BLOCK // 2), np.uint8)
    blocks[..., 0] = scales
    blocks[..., 1::2] = first & 0x0F | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return blocks.reshape(len(scales), -1)

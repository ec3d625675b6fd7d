"""Qwen 3.5 and Qwen3-Next, in which most layers have a gated delta net in place of attention."""

import numpy as np

from llamacore.conversion.families.decoder import Decoder
from llamacore.conversion.families.experts import EXPERT_ALIASES, EXPERTS_EVERYWHERE, Experts
from llamacore.conversion.families.rope import add_mrope, add_rope, rope_of, rotated_size
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope
from llamacore.formats.writer import Rows


class Qwen35(Decoder):
    arch = "qwen35"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    head_norms = True
    norm_offset = 1

    def describe(self) -> None:
        super().describe()
        config = self.config
        self._taps = count(config, "linear_conv_kernel_dim", 4)
        self._state = count(config, "linear_key_head_dim", 128)
        self._key_heads = count(config, "linear_num_key_heads", 16)
        self._value_heads = count(config, "linear_num_value_heads", 32)
        if count(config, "linear_value_head_dim", 128) != self._state:
            raise self.unsupported("has a linear_value_head_dim unlike linear_key_head_dim", "has one size")
        if self._value_heads % self._key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        interval = count(config, "full_attention_interval", 4)
        self._linear = self.layers_of("linear_attention", self.periodic(interval))
        period = [*self._linear, False].index(False) + 1
        self.keys |= {
            "ssm.conv_kernel": self._taps,
            "ssm.state_size": self._state,
            "ssm.group_count": self._key_heads,
            "ssm.time_step_rank": self._value_heads,
            "ssm.inner_size": self._value_heads * self._state,
            "full_attention_interval": period,
        }
        if self._linear != self.periodic(period):
            self.keys["attention.recurrent_layers"] = self._linear

    def positions(self) -> None:
        pairs = rotated_size(rope_of(self.config), self.head_size) // 2
        add_mrope(self, self.head_size, [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3], partial=True)

    def attention(self, at: Scope, index: int) -> None:
        if index < self.layers and self._linear[index]:
            self._delta_net(at.within("linear_attn."))
        else:
            super().attention(at, index)

    def queries(self, at: Scope) -> None:
        """Each head's query is followed by its gate."""
        at.copy("self_attn.q_proj", "attn_q", 2 * self.heads * self.head_size, self.width)
        self.norm(at, "self_attn.q_norm", "attn_q_norm", self.head_size)

    def _projections(self, at: Scope) -> tuple[Rows, Rows]:
        """Adds a delta net's inputs, and returns the order of its channels and of its value heads."""

        def interleaved(rows: Rows) -> Rows:
            """transformers keeps the value heads of one key head together, and GGUF interleaves them."""
            groups = rows.reshape(self._key_heads, self._value_heads // self._key_heads, -1)
            return groups.swapaxes(0, 1).ravel()

        width, keys = self.width, 2 * self._key_heads * self._state
        rows = at.rows("in_proj_qkv", keys + self._value_heads * self._state, width)
        values, heads = interleaved(rows[keys:] - keys), interleaved(rows[: self._value_heads])
        channels = np.concatenate([rows[:keys], keys + values])
        at.copy("in_proj_qkv", "attn_qkv", len(channels), width, order=channels)
        at.copy("in_proj_z", "attn_gate", len(values), width, order=values)
        at.copy("in_proj_b", "ssm_beta", len(heads), width, order=heads)
        at.copy("in_proj_a", "ssm_alpha", len(heads), width, order=heads)
        return channels, heads

    def _delta_net(self, at: Scope) -> None:
        channels, heads = self._projections(at)
        keys = 2 * self._key_heads * self._state
        values = channels[keys:] - keys
        taps = at.take("conv1d.weight", len(channels), 1, self._taps, reshape=(len(channels), self._taps))
        at.put("ssm_conv1d.weight", taps.select(channels))
        at.put("ssm_a", at.take("A_log", len(heads)).select(heads).change(lambda log: -np.exp(log)))
        at.put("ssm_dt.bias", at.take("dt_bias", len(heads)).select(heads))
        at.copy("norm", "ssm_norm", self._state)  # the one norm with no offset
        output = at.take("out_proj.weight", self.width, len(values))
        at.put("ssm_out.weight", output.change(lambda run: run.take(values, axis=1)))


class Qwen35Moe(Qwen35):
    arch = "qwen35moe"
    defaults = Qwen35.defaults | {"num_key_value_heads": 2, "num_experts_per_tok": 8}
    aliases = EXPERT_ALIASES | {"shared_expert_intermediate_size": "intermediate_size"}

    def describe(self) -> None:
        super().describe()
        self.experts = Experts(self, "moe_intermediate_size")
        self.keys["expert_shared_feed_forward_length"] = self.inner

    def feed_forward(self, at: Scope, index: int) -> None:
        at = at.within("mlp.")
        self.experts.router(at, "gate")
        self.experts.matrices(at)
        self.gated(at.within("shared_expert."), self.inner, "_shexp")
        gate = at.take("shared_expert_gate.weight", 1, self.width, reshape=(self.width,))
        at.put("ffn_gate_inp_shexp.weight", gate)


class Qwen3Next(Qwen35Moe):
    """Its value heads keep their order, and its checkpoints fuse the inputs of each key head."""

    arch = "qwen3next"
    defaults = Qwen35Moe.defaults | {"num_experts_per_tok": 10}
    only = Qwen35Moe.only | EXPERTS_EVERYWHERE

    def positions(self) -> None:
        add_rope(self, rope_of(self.config), self.head_size, partial=True)

    def _projections(self, at: Scope) -> tuple[Rows, Rows]:
        size, heads = self._state, self._value_heads
        groups = at.rows("in_proj_qkvz", 2 * (self._key_heads + heads) * size, self.width).reshape(
            self._key_heads, -1
        )
        cuts = [size, 2 * size, (2 + heads // self._key_heads) * size]
        *inputs, gates = (part.ravel() for part in np.split(groups, cuts, axis=1))
        channels = np.concatenate(inputs)
        at.copy("in_proj_qkvz", "attn_qkv", groups.size, self.width, order=channels)
        at.copy("in_proj_qkvz", "attn_gate", groups.size, self.width, order=gates)
        at.copy("in_proj_ba", "ssm_ba", 2 * heads, self.width)
        return np.arange(len(channels)), np.arange(heads)

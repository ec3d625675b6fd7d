"""A mixture of experts, whose matrices GGUF stacks as `[expert, out, in]`."""

from collections.abc import Sequence
from itertools import chain

from llamacore.conversion.families.family import Family
from llamacore.conversion.folder import count, number
from llamacore.conversion.weights import Scope, Weight
from llamacore.formats.writer import Tensor

# transformers writes the number of experts under either name.
EXPERT_ALIASES = {"num_local_experts": "num_experts"}
# What Qwen's architectures with experts imply.
EXPERTS_EVERYWHERE: dict[str, tuple[object, ...]] = {
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}


class Experts:
    """Gives the family its keys. `used` and `inner` are the config's names for those numbers."""

    def __init__(self, family: Family, inner: str, used: str = "num_experts_per_tok") -> None:
        self.count = count(family.config, "num_experts")
        self.inner = count(family.config, inner)
        self._width = family.width
        self._used = count(family.config, used)
        if self._used > self.count:
            raise ValueError(f"{used} is above the number of experts, {self.count}")
        family.keys |= {
            "expert_count": self.count,
            "expert_used_count": self._used,
            "expert_feed_forward_length": self.inner,
        }

    def add_routing(self, family: Family, *, sigmoid: bool, normalized: bool) -> None:
        """The keys that say how experts are picked and weighed. `normalized` is the config's default."""
        config = family.config
        groups = count(config, "n_group", 1)
        used_groups = count(config, "topk_group", groups)
        if self.count % groups or not self._used <= used_groups * (self.count // groups) <= self.count:
            raise ValueError(f"n_group and topk_group do not fit {self._used} of {self.count} experts")
        family.keys |= {
            "expert_gating_func": 2 if sigmoid else 1,
            "expert_weights_norm": bool(config.get("norm_topk_prob", normalized)),
            "expert_weights_scale": number(config, "routed_scaling_factor", 1),
            "expert_group_count": groups,
            "expert_group_used_count": used_groups,
        }

    def router(self, at: Scope, name: str, *, bias: bool = False) -> None:
        at.copy(name, "ffn_gate_inp", self.count, self._width, bias=bias)

    def stacks(self, at: Scope, gate_up: str, down: str) -> None:
        both = at.take(gate_up, self.count, 2 * self.inner, self._width)
        at.put("ffn_gate_exps.weight", both.select(slice(self.inner)))
        at.put("ffn_up_exps.weight", both.select(slice(self.inner, None)))
        at.put("ffn_down_exps.weight", at.take(down, self.count, self._width, self.inner))

    def matrices(self, at: Scope, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> None:
        """From two stacks, as transformers holds them, or from each expert's three `names`."""
        inner, width = self.inner, self._width
        if "experts.gate_up_proj" in at:
            self.stacks(at, "experts.gate_up_proj", "experts.down_proj")
            return
        for old, new in zip(names, ("gate", "up", "down"), strict=True):
            self.stack(at, old, new, *((width, inner) if new == "down" else (inner, width)))

    def stack(self, at: Scope, old: str, role: str, rows: int, cols: int) -> None:
        """The experts' matrices of one role, from a stack or from each expert."""
        new = f"ffn_{role}_exps.weight"
        if f"experts.{old}" in at:
            at.put(new, at.take(f"experts.{old}", self.count, rows, cols))
            return
        parts = [at.take(f"experts.{index}.{old}.weight", rows, cols) for index in range(self.count)]
        at.tensors.append(_stacked(at.new + new, parts, (rows, cols)))


def _stacked(name: str, parts: Sequence[Weight], shape: tuple[int, int]) -> Tensor:
    return Tensor(
        name,
        (len(parts), *shape),
        lambda: chain.from_iterable(part.chunks() for part in parts),
        f"{parts[0].origin}, or the same of another expert,",
    )

"""Gemma 4's assistant: a draft head in a checkpoint of its own, whose layers read the model's KV cache."""

from llamacore.conversion.families.gemma4 import Gemma4
from llamacore.conversion.folder import count
from llamacore.conversion.weights import Scope


class Gemma4Assistant(Gemma4):
    arch = "gemma4-assistant"
    defaults = Gemma4.defaults | {"backbone_hidden_size": 1536, "hidden_size_per_layer_input": 0}
    # With these, transformers computes only the logits that are likely to be largest.
    unneeded = r"masked_embedding\."

    def describe(self) -> None:
        self.config["num_kv_shared_layers"] = 0  # none of them is shared with another of its own
        super().describe()
        self._owners, self._model_width = 0, count(self.config, "backbone_hidden_size")
        self.keys |= {
            "attention.shared_kv_layers": self.layers,
            "nextn_predict_layers": self.layers,
            "embedding_length_out": self._model_width,
        }

    def ends(self, top: Scope, model: Scope) -> None:
        super().ends(top, model)
        top.copy("pre_projection", "nextn.pre_projection", self.width, 2 * self._model_width)
        top.copy("post_projection", "nextn.post_projection", self._model_width, self.width)

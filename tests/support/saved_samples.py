"""The models behind the saved contexts in tests/api/saved/, and the script that made those files.

python tests/support/saved_samples.py SRC    SRC is the package folder of the release that wrote version 1
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tiny_model import TinyModel

FOLDER = Path(__file__).parents[1] / "api" / "saved"
TOKENS = list(range(40))


class Sample(NamedTuple):
    """`keys` are the model's when the context was saved, and `added` those of its new conversion."""

    holds: bool
    size: int
    keys: dict
    added: dict = {}  # noqa: RUF012


_WINDOW, _LENGTH = "attention.sliding_window", "context_length"
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
_ORIGINAL, _MAGNITUDE = "rope.scaling.original_context_length", {"rope.scaling.attn_factor": 1.25}
SAMPLES = {
    "window-passed": Sample(False, 64, {_WINDOW: 16}),
    "window-not-reached": Sample(True, 128, {_WINDOW: 64}),
    "window-converted-again": Sample(True, 16, {_LENGTH: 16}, {_LENGTH: 512, _WINDOW: 16}),
    "window-converted-again-passed": Sample(False, 64, {_LENGTH: 16}, {_LENGTH: 512, _WINDOW: 16}),
    "window-in-one-layer": Sample(
        False, 64, {_LENGTH: 64}, {_LENGTH: 512, _WINDOW: 64, f"{_WINDOW}_pattern": (False, True)}
    ),
    "yarn": Sample(True, 64, _YARN),
    "yarn-beta": Sample(False, 64, _YARN | {"rope.scaling.yarn_beta_slow": 8.0}),
    "longrope-small-context": Sample(True, 64, {_ORIGINAL: 64} | _MAGNITUDE),
    "longrope-short-text": Sample(False, 128, {_ORIGINAL: 64} | _MAGNITUDE),
    "longrope-long-text": Sample(True, 128, {_ORIGINAL: 32} | _MAGNITUDE),
    "gemma3-bases": Sample(False, 64, {"rope.global.freq_base": 50.0}),
}


def write_model(name, path, keys):
    model = TinyModel(width=32, hidden=32, heads=2, kv_heads=1, head_size=8)
    ones = {}
    if name.startswith("longrope"):
        model.tensors["rope_factors_short.weight"] = (np.float32([1, 1, 1.5, 2]), "F32")
        model.tensors["rope_factors_long.weight"] = (np.float32([2, 4, 6, 8]), "F32")
    if name.startswith("gemma3"):
        model.architecture = "gemma3"
        model.keys = {key.replace("llama.", "gemma3."): value for key, value in model.keys.items()}
        ones = {"attn_q_norm": 8, "attn_k_norm": 8, "post_attention_norm": 32, "post_ffw_norm": 32}
    for norm, width in ones.items():
        model.tensors |= {f"blk.{i}.{norm}.weight": (np.ones(width, np.float32), "F32") for i in (0, 1)}
    model.keys |= {f"{model.architecture}.{key}": value for key, value in keys.items()}
    return model.write(path)


_SAVE = f"""import sys, llamacore
context = llamacore.Context(llamacore.Model(sys.argv[1], device="cpu"), size=int(sys.argv[2]))
context.eval({TOKENS})
context.save(sys.argv[3])"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, sample in SAMPLES.items():
            path = write_model(name, Path(folder, "tiny.gguf"), sample.keys)
            command = [
                sys.executable,
                "-c",
                _SAVE,
                path,
                str(sample.size),
                FOLDER / f"version-1-{name}.context",
            ]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": sys.argv[1]}, check=True)

"""Models and mmproj files from llama.cpp's converter give transformers' logits for a prompt with images."""

import json

import pytest
from families import weights_of
from gguf import GGUFValue, GGUFValueType
from reference import error
from test_llama_cpp_converter import BOUND, pytestmark, their_file  # noqa: F401
from tiny_checkpoint import edit, edit_weights
from vision_models import (
    IDS,
    MODELS,
    logits_of,
    make_layout,
    their_logits,
    transpose_experts,
    write_checkpoint,
)

from llamacore import convert
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf

# Its files leave out the processor's limits on an image's area and Qwen's window, which are tiny here.
_QWEN_LIMITS = {"image_min_pixels": 512, "image_max_pixels": 3300, "window_size": 24}
_LIMITS = {"qwen": _QWEN_LIMITS, "gemm": {"image_max_pixels": 70 * 12**2}}
# Its files imply Gemma 3's pattern of sliding layers, and by their width that a Gemma 4 is causal.
_IMPLIED = {"gemma3": {"num_hidden_layers": 6, "layer_types": None}, "gemma4-small": {"hidden_size": 1536}}


def as_published(name, folder):
    """The converter reads these in place of what transformers saves."""
    config = json.loads((folder / "config.json").read_text())
    if name == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    if name.startswith("gemma4"):
        config["text_config"]["global_head_dim"] = 32
    if name == "gemma4-unified":
        config["audio_config"] = {"audio_embed_dim": 16, "hidden_size": 16}
    edit(folder / "config.json", **config)
    if name == "qwen3vlmoe":
        transpose_experts(folder)
    if name == "gemma3":
        edit(folder / "preprocessor_config.json", image_seq_length=16)
        tower = {key: w for key, w in weights_of(folder).items() if key.startswith("vision_tower.")}
        moved = {key.replace("tower.", "tower.vision_model."): w for key, w in tower.items()}
        edit_weights(folder, dict.fromkeys(tower) | moved)


@pytest.mark.parametrize("name", MODELS)
def test_two_images_between_text(their_file, tmp_path, name):  # noqa: F811
    transformers = pytest.importorskip("transformers")
    # The converter takes only the byte-level tokenizers of published models, and for these only their own.
    ours = name.startswith(("gemma4", "qwen35"))
    folder = write_checkpoint(
        make_layout(name, vocab_size=320 if ours else 50304, **_IMPLIED.get(name, {})), tmp_path / "small"
    )
    row_end = IDS["[IMG_BREAK]"]
    if not ours:
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        tokenizer.add_tokens(["[IMG_BREAK]"], special_tokens=True)
        tokenizer.save_pretrained(folder)
        row_end = tokenizer.convert_tokens_to_ids("[IMG_BREAK]")
    expected = their_logits(name, folder, row_end)

    as_published(name, folder)
    keys, tensors = read_model(their_file(folder, "--mmproj"))
    for key, value in _LIMITS.get(name[:4], {}).items():
        keys.setdefault(f"clip.vision.{key}", GGUFValue(value, GGUFValueType.UINT32))
    write_gguf(tmp_path / "mmproj.gguf", keys, tensors)
    del tensors
    model = (
        convert(folder, tmp_path / "ours.gguf", quantize="F32", mmproj=None) if ours else their_file(folder)
    )
    assert (
        error(logits_of(model, tmp_path / "mmproj.gguf", row_end=row_end)[:, :320], expected[:, :320]) < BOUND
    )

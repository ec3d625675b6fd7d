"""Models and mmproj files from llama.cpp's converter give transformers' logits for a prompt with images."""

import json

import pytest
import smolvlm
from families import weights_of
from gguf import GGUFValue, GGUFValueType
from reference import error
from test_llama_cpp_converter import BOUND, pytestmark, their_file  # noqa: F401
from tiny_checkpoint import edit, edit_weights
from tokenizers import Tokenizer, decoders, models, normalizers
from vision_models import (
    IDS,
    MODELS,
    logits_of,
    make_layout,
    their_logits,
    transpose_experts,
    write_checkpoint,
)

from llamacore import Model
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf

# Its files leave out the processor's limits on an image's area and Qwen's window, which are tiny here.
_QWEN_LIMITS = {"image_min_pixels": 512, "image_max_pixels": 3300, "window_size": 24}
_LIMITS = {"qwen": _QWEN_LIMITS, "gemm": {"image_max_pixels": 70 * 12**2}}
# Its files imply Gemma 3's pattern of sliding layers, and by their width that a Gemma 4 is causal.
_IMPLIED = {"gemma3": {"num_hidden_layers": 6, "layer_types": None}, "gemma4-small": {"hidden_size": 1536}}
# As in the published Gemma 4. The converter needs two sizes of head, and a file without a cap implies 30.
_GEMMA4 = {"global_head_dim": 64, "final_logit_softcapping": 30.0}


def as_published(name, folder):
    """The converter reads these in place of what transformers saves."""
    config = json.loads((folder / "config.json").read_text())
    if name == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    if name == "qwen35":  # for its own type, transformers would alter the tokenizer that stands in here
        config["model_type"] = "qwen3_5_with_another_tokenizer"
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


def write_byte_fallback_tokenizer(folder):
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["a", "b", "ab", *(f"<unused{i}>" for i in range(56))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("a", "b")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("name", MODELS)
def test_two_images_between_text(their_file, tmp_path, name):  # noqa: F811
    transformers = pytest.importorskip("transformers")
    gemma = name.startswith("gemma4")
    changes = _GEMMA4 if gemma else {"vocab_size": 50304}
    folder = write_checkpoint(make_layout(name, **changes, **_IMPLIED.get(name, {})), tmp_path / "small")
    row_end = IDS["[IMG_BREAK]"]
    if gemma:
        write_byte_fallback_tokenizer(folder)
    else:  # the converter takes only the byte-level tokenizers of published models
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
    model = their_file(folder, *["--no-nextn"] * (name == "qwen35"))
    assert (
        error(logits_of(model, tmp_path / "mmproj.gguf", row_end=row_end)[:, :320], expected[:, :320]) < BOUND
    )


@pytest.mark.real_model
def test_smolvlm_with_its_real_weights(their_file, tmp_path):  # noqa: F811
    (folder := tmp_path / "smolvlm").symlink_to(smolvlm.checkpoint())
    mmproj = their_file(folder, "--mmproj", "--outtype", "f16").rename(tmp_path / "mmproj-smolvlm.gguf")
    model = their_file(folder, "--outtype", "f16")
    assert smolvlm.divergence(model, mmproj) < 0.001
    chat = Model(model).chat()
    reply = chat.send("What is written here?", images=[smolvlm.sign("GARDEN")], temperature=0, max_tokens=20)
    assert "garden" in reply.text.lower()

"""Image encoders, and the text models that take their rows, give transformers' logits."""

import zlib
from functools import cache

import numpy as np
import pytest
import smolvlm
from gguf import GGUFValue, GGUFValueType
from PIL import Image
from reference import error
from tiny_checkpoint import edit, edit_weights
from units import open_unit, rounds_to_halves
from vision_models import (
    MODELS,
    convert_model,
    images,
    load_encoder,
    load_engine,
    logits_of,
    new_sequence,
    prompt_of,
    step,
    transpose_experts,
)

from llamacore import ModelFileError, UnsupportedModelError, _core, convert
from llamacore.conversion.vision import convert_encoder
from llamacore.formats.reader import read_model
from llamacore.formats.writer import Tensor, write_gguf
from llamacore.vision import Run
from llamacore.vision.projector import BICUBIC, resized

BOUND = 2**-9  # the KV cache is float16


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(lambda name: convert_model(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", MODELS)
def test_two_images_between_text_give_transformers_logits(case, name):
    made = case(name)
    assert error(logits_of(made.model, made.mmproj)[:, :64], made.expected) < BOUND


@pytest.mark.real_model
def test_smolvlm_in_f16_gives_transformers_ids_and_logits(tmp_path):
    pytest.importorskip("transformers")
    model = convert(smolvlm.checkpoint(), tmp_path / "model.gguf", progress=False)
    assert smolvlm.divergence(model, tmp_path / "mmproj-model.gguf") < 0.001


# Between them these have every kind of block that runs there, M-RoPE, deepstack and bidirectional spans.
@pytest.mark.parametrize("name", ["gemma4", "qwen25vl", "qwen3vl"])
@pytest.mark.parametrize("gpu", ["opencl", "cuda", "metal-portable"])
def test_a_gpu_gives_transformers_logits(case, name, gpu):
    made, unit = case(name), open_unit(gpu)
    assert load_encoder(made.mmproj, unit)[1].on_gpu
    bound = 2**-6 if rounds_to_halves(unit) else BOUND
    assert error(logits_of(made.model, made.mmproj, unit)[:, :64], made.expected) < bound


@pytest.mark.parametrize("name", ["idefics3", "gemma4-small", "qwen3vl", "qwen35"])
def test_a_prompt_may_be_cut_within_a_causal_image(case, name):
    engine, (tokens, runs) = load_engine(case(name).model), prompt_of(case(name).mmproj)
    sequence = new_sequence(engine)
    parts = [step(engine, sequence, tokens[first : first + 11], runs) for first in range(0, len(tokens), 11)]
    assert np.array_equal(np.concatenate(parts), step(engine, new_sequence(engine), tokens, runs))


def test_transposed_stacks_of_experts_convert_alike(tmp_path):
    made = convert_model("qwen3vlmoe", tmp_path)
    transpose_experts(made.folder)
    again = convert(made.folder, tmp_path / "again.gguf", quantize="F32", mmproj=None, progress=False)
    assert np.array_equal(logits_of(again, made.mmproj), logits_of(made.model, made.mmproj))


def test_sequences_with_images_share_a_batch(case):
    engine, (tokens, runs) = load_engine(case("qwen3vl").model), prompt_of(case("qwen3vl").mmproj)
    spans = [_core.Span(new_sequence(engine), each, len(each)) for each in ([5, 6, 7], list(tokens))]
    spans[1].images = [_core.ImageSpan(*run) for run in runs]
    together = engine.step(spans, 0, lambda: None, None)
    assert np.array_equal(together[0], step(engine, new_sequence(engine), [5, 6, 7], []))
    assert np.array_equal(together[1], step(engine, new_sequence(engine), tokens, runs))


def test_text_after_an_image_needs_only_its_shape(case):
    engine, (tokens, runs) = load_engine(case("qwen25vl").model), prompt_of(case("qwen25vl").mmproj)
    whole, sequence = step(engine, new_sequence(engine), tokens, runs), new_sequence(engine)
    step(engine, sequence, tokens[:-3], runs)
    assert np.array_equal(step(engine, sequence, tokens[-3:], [(*run[:4], None) for run in runs]), whole[-3:])


def test_a_span_with_faulty_images_is_refused(case):
    engine, (tokens, runs) = load_engine(case("gemma3").model), prompt_of(case("gemma3").mmproj)
    first = runs[0]
    for given, faulty, cause in [
        (tokens[:10], runs, "within this image"),
        (tokens, runs[::-1], "in order"),
        (tokens, [(first[0], first[1], 5, *first[3:]), runs[1]], "whole grids"),
        (tokens, [(*first[:4], None), runs[1]], "do not fit the model"),
        (tokens, [(*first[:4], first[4][..., :32].copy()), runs[1]], "do not fit the model"),
        (tokens, runs[:1], "outside the vocabulary"),
    ]:
        sequence = new_sequence(engine)
        with pytest.raises(ValueError, match=cause):
            step(engine, sequence, given, faulty)
        assert len(sequence) == 0


@pytest.mark.parametrize("name", ["idefics3", "gemma4", "mistral3", "qwen25vl", "qwen3vl"])
@pytest.mark.parametrize("size", [(1, 1), (1, 15), (120, 9), (64, 64)])
def test_the_layout_foretells_the_rows_of_any_image(case, name, size):
    projector, encoder = load_encoder(case(name).mmproj)
    pictures = projector.prepare(Image.new("RGB", size, "teal"))
    counts = [part.count for part in projector.layout(*size) if isinstance(part, Run)]
    assert counts == [projector.encode(encoder, each, lambda: None).shape[1] for each in pictures]


@pytest.mark.parametrize(
    ("width", "height", "size", "checksum"),
    [
        (37, 91, (32, 80), 0x91BAD97E),
        (91, 37, (80, 32), 0x01E9DA54),
        (100, 100, (90, 32), 0x2DD388B2),
        (3, 400, (32, 32), 0xAB27240B),
    ],
)
def test_every_pillow_resizes_to_the_same_pixels(width, height, size, checksum):
    """The checksums are those of `Image.resize` in Pillow 12.3."""
    image = Image.fromarray(
        (np.arange(height * width * 3) ** 2 % 251).astype(np.uint8).reshape(height, -1, 3)
    )
    assert zlib.crc32(resized(image, size, BICUBIC).tobytes()) == checksum


def rewritten(path, out, change):
    keys, tensors = read_model(path)
    write_gguf(out, keys, change(keys, tensors) or tensors)
    return out


def test_old_files_with_swapped_names_give_the_same_rows(case, tmp_path):
    def swap(_, tensors):
        names = [t.name.replace("_up", "_?").replace("_down", "_up").replace("_?", "_down") for t in tensors]
        return [Tensor(name, t.shape, t.chunks, "", t.format) for name, t in zip(names, tensors, strict=True)]

    for name in ("idefics3", "qwen25vl"):
        old = rewritten(case(name).mmproj, tmp_path / f"{name}.gguf", swap)
        assert np.array_equal(prompt_of(old)[1][0][4], prompt_of(case(name).mmproj)[1][0][4])


def _setting(key, value):
    return lambda keys, _: keys.update({key: GGUFValue(value, GGUFValueType.get_type(value))})


def _without(name):
    return lambda _, tensors: [tensor for tensor in tensors if tensor.name != name]


def _with_stray_tensor(_, tensors):
    return [*tensors, Tensor("v.class_embd", (4,), lambda: [np.zeros(4, np.float32)], "")]


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        (_setting("clip.projector_type", "ldp"), UnsupportedModelError, "projector type 'ldp'"),
        (_setting("clip.has_vision_encoder", False), ModelFileError, "no image encoder"),
        (_setting("clip.vision.image_std", [1.0, 0.0, 1.0]), ModelFileError, "image_std"),
        (_setting("clip.vision.image_std", [1.0, 1e-42, 1.0]), ModelFileError, "image_std"),
        (_setting("clip.vision.image_mean", "grey"), ModelFileError, "image_mean"),
        (_setting("clip.vision.image_size", 40), ModelFileError, "position_embd"),
        (_setting("clip.vision.patch_size", 8), ModelFileError, "patch_embd"),
        (_setting("clip.vision.attention.head_count", 5), ModelFileError, "5 heads"),
        (_setting("clip.vision.projection_dim", 32), ModelFileError, "do not fit its projector"),
        (_setting("clip.vision.feature_layer", 1), UnsupportedModelError, "feature_layer"),
        (_without("v.blk.1.ln2.weight"), ModelFileError, "ln2"),
        (_with_stray_tensor, UnsupportedModelError, "class_embd"),
    ],
)
def test_a_faulty_mmproj_file_is_refused(case, tmp_path, change, kind, cause):
    with pytest.raises(kind, match=cause):
        prompt_of(rewritten(case("idefics3").mmproj, tmp_path / "faulty.gguf", change))


def test_a_checkpoint_that_a_file_cannot_express_is_refused(tmp_path):
    folder, out = convert_model("gemma3", tmp_path).folder, tmp_path / "refused.gguf"
    edit(folder / "preprocessor_config.json", do_pan_and_scan=True)
    with pytest.raises(UnsupportedModelError, match="do_pan_and_scan"):
        convert_encoder(folder, out)
    edit(folder / "preprocessor_config.json", do_pan_and_scan=None)
    edit_weights(folder, {"vision_tower.vision_model.extra": np.zeros(3, np.float32)})
    with pytest.raises(UnsupportedModelError, match="extra"):
        convert_encoder(folder, out)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ModelFileError, match="preprocessor_config"):
        convert_encoder(folder, out)
    assert not out.exists()


def test_an_interrupted_encoder_can_go_on(case):
    projector, encoder = load_encoder(case("idefics3").mmproj)
    picture = projector.prepare(images()[0])[0]
    rows = projector.encode(encoder, picture, lambda: None)
    # The callback is due only every 50 ms, so this takes far more patches than a picture has.
    pixels, places = np.zeros((1 << 14, 48), np.float32), np.zeros((1 << 14, 2), np.int32)
    with pytest.raises(ZeroDivisionError):
        encoder.encode(pixels, None, places, [], lambda: 1 / 0)
    assert np.array_equal(projector.encode(encoder, picture, lambda: None), rows)

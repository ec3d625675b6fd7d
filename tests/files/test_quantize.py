import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from tiny_checkpoint import converted, make_checkpoint, read_formats, read_keys, read_tensors
from tiny_model import TinyModel

from llamacore import Model, ModelFileError, UnsupportedModelError, kernels, quantize
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf
from llamacore.quantizing.imatrix import write_importance

UP, DOWN = "blk.1.ffn_up.weight", "blk.1.ffn_down.weight"


@pytest.fixture
def model():
    return TinyModel(["F16", "BF16", "F32"], width=64, hidden=96, heads=2, head_size=32)


@pytest.fixture
def source(model, tmp_path):
    return model.write(tmp_path / "source.gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def raw(path, name):
    return next(tensor.data for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)


def test_matrices_are_quantized_and_the_rest_is_copied(model, tmp_path, out):
    kept = {
        "ids.weight": (np.arange(64, dtype=np.int32).reshape(2, 32), "I32"),
        "blk.0.attn_q.bias": (np.ones(7, np.float16), "F16"),
        "scale": (np.ones(3), "F64"),
    }
    model.tensors |= kept
    source = model.write(tmp_path / "source.gguf", alignment=256)
    calls = []
    assert quantize(source, out, "q5_1", progress=lambda *call: calls.append(call)) == out
    before, after = gguf.GGUFReader(source).tensors, gguf.GGUFReader(out).tensors
    assert calls[-1] == (sum(tensor.n_bytes for tensor in after),) * 2
    for old, new in zip(before, after, strict=True):
        expected = old.data
        if old.name not in kept and "norm" not in old.name:
            format = "Q8_0" if old.name == "output.weight" else "Q5_1"
            weights = gguf.dequantize(old.data, old.tensor_type)
            importance = None if old.name in ("output.weight", "token_embd.weight") else guessed(weights)
            expected = kernels.quantize(weights, format, importance=importance)
        assert new.name == old.name
        np.testing.assert_array_equal(new.data, expected, strict=True)


def guessed(weights):
    squares = np.square(weights).sum(0, np.float64)
    return np.minimum(np.maximum(squares / np.median(squares), np.median(squares) / squares), 10) ** 3


def test_without_an_imatrix_unusual_columns_count_for_more(model, tmp_path, out):
    weights, name = np.float32(np.random.default_rng(0).normal(size=(3, 400, 64))), "blk.0.ffn_up_exps.weight"
    weights[0, :, 5] /= 3
    weights[1, :, 9] *= 2
    weights[2, :, 10:] = 0
    model.tensors[name] = (weights, "F32")
    quantize(model.write(tmp_path / "source.gguf"), out, "Q4_0")
    errors = ((read_tensors(out)[name] - weights) ** 2).mean(1)
    for expert, column in [(0, 5), (1, 9)]:
        assert errors[expert, column] < 0.5 * np.median(errors[expert, :32])
    assert not errors[2, 10:].any()


def test_keys_keep_their_exact_types(source, tmp_path, out):
    kinds = gguf.GGUFValueType
    keys, tensors = read_model(source)
    for kind in set(kinds) - {kinds.ARRAY}:
        value = {kinds.STRING: "not UTF-8: \udcff", kinds.BOOL: True}.get(kind, 7)
        keys[f"one.{kind.name}"] = gguf.GGUFValue(value, kind)
        keys[f"many.{kind.name}"] = gguf.GGUFValue((value, value), kinds.ARRAY, kind)
        keys[f"none.{kind.name}"] = gguf.GGUFValue((), kinds.ARRAY, kind)
    write_gguf(tmp_path / "odd.gguf", keys, tensors)
    quantize(tmp_path / "odd.gguf", out, "Q4_K")
    assert read_model(out)[0] == keys | {
        "general.file_type": gguf.GGUFValue(gguf.LlamaFileType.MOSTLY_Q4_K_M, kinds.UINT32),
        "general.quantization_version": gguf.GGUFValue(2, kinds.UINT32),
    }
    assert gguf.GGUFReader(out).fields["many.INT16"].types == [kinds.ARRAY, kinds.INT16]


def test_parts_and_threads_change_nothing(model, source, tmp_path, out):
    whole = quantize(source, out, "Q4_0", threads=1).read_bytes()
    model.write(tmp_path / "split.gguf", split_max_tensors=8)
    assert quantize(tmp_path / "split-00002-of-00003.gguf", out, "Q4_0", threads=3).read_bytes() == whole


def test_converting_equals_quantizing_afterwards(tmp_path, out):
    folder = make_checkpoint(tmp_path / "tiny", hidden_size=256, num_hidden_layers=1)
    expected = quantize(converted(folder, quantize="BF16"), out, "Q4_K_M").read_bytes()
    assert Model(folder, quantize="Q4_K_M").path.read_bytes() == expected


def test_large_tensors_go_in_pieces(model, tmp_path, out):
    table = np.tile(np.random.default_rng(0).normal(size=(99, 64)).astype(np.float16), (1500, 1))
    model.tensors["token_embd.weight"] = (table, "F16")
    source = model.write(tmp_path / "source.gguf")
    tracemalloc.start()
    try:
        quantize(source, out, "Q8_0")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < table.nbytes
    assert np.array_equal(
        raw(out, "token_embd.weight"), np.tile(kernels.quantize(table[:99], "Q8_0"), (1500, 1))
    )


def test_the_first_override_that_matches_wins(source, out):
    plain = read_formats(quantize(source, out, "Q4_0"))
    quantize(source, out, "Q4_0", overrides={r"1\.ffn_up": "bf16", "ffn_up|^output": "Q5_1"})
    assert read_formats(out) == plain | {UP: "BF16", "blk.0.ffn_up.weight": "Q5_1", "output.weight": "Q5_1"}


def test_tied_embeddings_also_answer_to_the_name_of_the_output(tmp_path):
    folder = make_checkpoint(tmp_path / "tiny", tie_word_embeddings=True)
    assert read_formats(converted(folder, overrides={"^output": "Q4_1"}))["token_embd.weight"] == "Q4_1"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mix": "IQ1_S"}, ValueError, "IQ1_S.*Q4_K_M"),
        ({"mix": 4}, TypeError, "name"),
        ({"threads": 0}, ValueError, "threads"),
        ({"overrides": ["attn_v"]}, TypeError, "mapping"),
        ({"overrides": {"attn_v": 8}}, TypeError, "strings"),
        ({"overrides": {"attn_v": "Q4_K_M"}}, ValueError, "Q4_K_M.*Q6_K"),
        ({"overrides": {"(": "Q8_0"}}, ValueError, "regular expression"),
        ({"overrides": {"norm": "Q8_0"}}, ValueError, "'norm' matches no weight matrix"),
        ({"overrides": {"ffn": "Q8_0", "ffn_up": "F16"}}, ValueError, "'ffn_up' .* earlier"),
        ({"overrides": {"ffn_up": "Q6_K"}}, ValueError, "Q6_K.*ffn_up.* 64 values"),
        ({"imatrix": "absent.gguf"}, FileNotFoundError, "absent"),
        ({"source": "org/repo"}, ValueError, "use convert"),
        ({"source": "."}, ValueError, "use convert"),
    ],
)
def test_wrong_arguments(source, out, options, error, words):
    with pytest.raises(error, match=words):
        quantize(**{"source": source, "out": out, "mix": "Q4_0"} | options)
    assert not out.exists()


def test_the_source_is_never_overwritten(source):
    with pytest.raises(ValueError, match="also an input"):
        quantize(source, source, "Q4_0")


def test_a_quantized_source_needs_consent(source, tmp_path, out):
    eight = quantize(source, tmp_path / "eight.gguf", "Q8_0")
    with pytest.raises(ValueError, match=r"already quantized.*requantize=True"):
        quantize(eight, out, "Q4_0")
    quantize(eight, out, "Q4_0", requantize=True)
    weights = read_tensors(eight)[UP]
    np.testing.assert_array_equal(
        raw(out, UP), kernels.quantize(weights, "Q4_0", importance=guessed(weights))
    )
    np.testing.assert_array_equal(raw(out, "output.weight"), raw(eight, "output.weight"))


@pytest.mark.parametrize(
    ("name", "tensor", "error", "words"),
    [
        (UP, (np.full((96, 64), np.nan, np.float16), "F16"), ModelFileError, "NaN or infinite"),
        (UP, (np.full((96, 64), 1e30, np.float32), "F32"), UnsupportedModelError, "too large for Q4_0"),
        (UP, (np.zeros((96, 36), np.uint8), "NVFP4"), UnsupportedModelError, "NVFP4"),
        ("output_norm.weight", (np.full(64, np.inf, np.float32), "F32"), ModelFileError, "NaN or infinite"),
    ],
)
def test_a_bad_weight_is_named(model, tmp_path, out, name, tensor, error, words):
    model.tensors[name] = tensor
    with pytest.raises(error, match=f"{name} .*{words}"):
        quantize(model.write(tmp_path / "source.gguf"), out, "Q4_0", requantize=True)
    assert not out.exists()


@pytest.fixture
def means(model):
    rng = np.random.default_rng(0)
    names = [name for name in model.tensors if name.startswith("blk.") and "norm" not in name]
    return {name: np.float32(rng.lognormal(0, 2, 96 if "down" in name else 64)) for name in names}


def modern(path, means):
    write_importance(path, {name: (4 * values, 4) for name, values in means.items()}, "text", 1, 4)
    return path


def legacy(path, means, tail=b"\1\0\0\0\4\0\0\0text"):
    entries = (
        struct.pack(f"<i{len(name)}sii{len(values)}f", len(name), name.encode(), 2, len(values), *2 * values)
        for name, values in means.items()
    )
    path.write_bytes(struct.pack("<i", len(means)) + b"".join(entries) + tail)
    return path


@pytest.mark.parametrize("write", [modern, legacy, lambda *given: legacy(*given, tail=b"")])
def test_importance_reaches_the_quantizer(source, means, tmp_path, out, write):
    quantize(source, out, "Q4_0", imatrix=write(tmp_path / "importance", means))
    weights = read_tensors(source)[DOWN]
    np.testing.assert_array_equal(raw(out, DOWN), kernels.quantize(weights, "Q4_0", importance=means[DOWN]))
    assert not np.array_equal(raw(out, DOWN), kernels.quantize(weights, "Q4_0"))
    assert read_keys(out)["quantize.imatrix.file"] == "importance"


@pytest.mark.parametrize("apart", [False, True])
def test_each_expert_has_its_own_importance(model, means, tmp_path, out, apart):
    rng, name = np.random.default_rng(0), "blk.0.ffn_up_exps.weight"
    weights, sums = np.float32(rng.normal(size=(3, 5, 64))), np.float32(rng.lognormal(0, 2, (3, 64)))
    model.tensors[name] = (weights, "F32")
    entries = {key: (values, 1) for key, values in means.items()}
    if apart:  # as the engine collects them
        entries |= {f"{name}#2": (sums[2], 2), f"{name}#0": (sums[0], 1)}
    else:
        entries[name] = (sums, [[1], [0], [2]])
    write_importance(tmp_path / "importance", entries, "text", 1, 4, experts=3)
    quantize(model.write(tmp_path / "source.gguf"), out, "Q4_0", imatrix=tmp_path / "importance")
    for found, matrix, importance in zip(
        raw(out, name), weights, [sums[0], np.ones(64), sums[2] / 2], strict=True
    ):
        np.testing.assert_array_equal(found, kernels.quantize(matrix, "Q4_0", importance=importance))


@pytest.mark.parametrize("write", [modern, legacy])
def test_an_imatrix_that_cannot_serve_is_explained(source, means, tmp_path, out, write, caplog):
    path = tmp_path / "importance"
    for entries, mix, error, words in [
        (means | {UP: np.ones(32)}, "Q4_0", ValueError, f"another model.* 32 values for {UP}, not 64"),
        (means | {"blk.2.ffn_up.weight": np.ones(64)}, "Q4_0", ValueError, r"another model.*blk\.2"),
        ({UP: means[UP]}, "Q4_0", ValueError, "another model.*layer 0"),
        (means | {UP: -means[UP]}, "Q4_0", ModelFileError, f"{UP} is negative"),
        ({}, "Q4_0", ModelFileError, "no entries"),
        (means, "F16", ValueError, "no effect"),
    ]:
        with pytest.raises(error, match=words):
            quantize(source, out, mix, imatrix=write(path, entries))
    whole = write(path, means).read_bytes()
    for length in (0, 3, 30, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match="importance"):
            quantize(source, out, "Q4_0", imatrix=path)
    del means[UP]
    quantize(source, out, "Q4_0", imatrix=write(path, means))
    assert f"lacks {UP}" in caplog.text


def test_files_of_the_wrong_kind(source, means, tmp_path, out):
    (tmp_path / "text").write_text("The text itself, by mistake.")
    for wrong in (source, tmp_path / "text"):
        with pytest.raises(ModelFileError, match="not an imatrix"):
            quantize(source, out, "Q4_0", imatrix=wrong)
    path = modern(tmp_path / "importance", means)
    with pytest.raises(ModelFileError, match="no weight matrices"):
        quantize(path, out, "Q4_0")
    keys, tensors = read_model(path)
    write_gguf(tmp_path / "no-counts", keys, tensors[:-1])
    with pytest.raises(ModelFileError, match="sums and counts"):
        quantize(source, out, "Q4_0", imatrix=tmp_path / "no-counts")
    keys["llamacore.imatrix.version"].value = 2
    write_gguf(tmp_path / "newer", keys, tensors)
    with pytest.raises(UnsupportedModelError, match="version 2"):
        quantize(source, out, "Q4_0", imatrix=tmp_path / "newer")

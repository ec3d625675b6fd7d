"""Sparse attention and n-gram embeddings, where the tests of all families do not reach."""

import numpy as np
import pytest
from families import convert_family, run, sample
from reference import error
from rewriting import rewrite

from llamacore import Context, Model, ModelFileError, UnsupportedModelError
from llamacore.conversion.checkpoint import is_converted
from llamacore.runtime.loading import Loading

BOUND = 2**-9  # keys and values are rounded to float16
TABLE = "per_layer_token_embd.weight"


def test_an_end_of_text_cuts_the_ngrams(family):
    case = family("qwen4exp")
    end = Model(case.path).metadata["qwen4exp.ple.eos_token_id"]
    tokens = [7, end, 8, 9, 10, end, end, 11, end, 12, 13]
    whole, context = Context(Model(case.path)).eval(tokens, all_logits=True), Context(Model(case.path))
    assert np.array_equal([context.eval([token]) for token in tokens], whole)
    assert error(whole, run(case.model, tokens)) < BOUND


def test_after_a_shift_the_kept_blocks_stand_before_the_window(tmp_path):
    """With one layer, no key depends on a forgotten token. The blocks begin at the same tokens in both."""
    changes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
    case = convert_family("qwen4exp", tmp_path / "small", **changes)
    tokens = np.random.default_rng(0).integers(5, 256, 200).tolist()
    logits = Context(Model(case.path), size=40, keep=12).eval(tokens, all_logits=True)
    for end in (44, 100, 152, 200):
        assert error(logits[end - 1], run(case.model, tokens[:12] + tokens[end - 28 : end])[-1]) < BOUND


@pytest.mark.parametrize(("cache_type", "bound"), [("q8_0", 2**-7), ("q4_0", 2**-3)])
def test_the_indexer_reads_a_quantized_cache(family, cache_type, bound):
    """The median passes over the queries for which rounding picks another block."""
    case = family("qwen4exp")
    whole = Context(Model(case.path, cache_type=cache_type)).eval(case.tokens, all_logits=True)
    assert np.median([error(*rows) for rows in zip(sample(whole), case.stored, strict=True)]) < bound
    pieces = Context(Model(case.path, cache_type=cache_type, batch_size=3, threads=3))
    assert np.array_equal(pieces.eval(case.tokens, all_logits=True), whole)


def test_the_ngram_table_stays_in_the_file(family, tmp_path, monkeypatch):
    def grow(tensors):
        tensors[TABLE] = np.pad(tensors[TABLE], ((0, 1 << 15), (0, 0)))

    sizes, plan = [], Loading._bytes_to_pack
    monkeypatch.setattr(Loading, "_bytes_to_pack", lambda *given: sizes.append(given[1]) or plan(*given))
    case = family("qwen4exp")
    for path in (case.path, rewrite(case.path, tmp_path / "m.gguf", grow)):
        assert case.error(Context(Model(path, weights="packed")).eval(case.tokens, all_logits=True)) < BOUND
    assert sizes[0] == sizes[1]


def test_the_keys_that_come_from_tensors_ask_for_no_second_conversion(family):
    assert is_converted(family("qwen4exp").folder, family("qwen4exp").path)


@pytest.mark.parametrize(
    ("keys", "fault", "words"),
    [
        ({"ple.head_offsets": [0, 53, 112, 200]}, ModelFileError, "outside its table"),
        ({"ple.head_vocab_sizes": [53, 0, 61, 67]}, ModelFileError, "outside its table"),
        ({"ple.head_offsets": [0, -1, 112, 173]}, ModelFileError, "head_offsets"),
        ({"ple.layer_multipliers": [1, 3]}, ModelFileError, "wrong lengths"),
        ({"ple.layers": [0, 1]}, UnsupportedModelError, "several layers"),
        ({"attention.compress_ratios": [0, 0, 0]}, UnsupportedModelError, "compress_ratios"),
        ({"attention.compress_ratios": [0, 0, 3]}, UnsupportedModelError, "blocks of 3"),
        ({"attention.indexer.top_k": 2}, UnsupportedModelError, "indexer"),
    ],
    ids=str,
)
def test_keys_that_cannot_be_run(family, tmp_path, keys, fault, words):
    keys = {f"qwen4exp.{key}": value for key, value in keys.items()}
    with pytest.raises(fault, match=words):
        Model(rewrite(family("qwen4exp").path, tmp_path / "m.gguf", keys=keys))


def test_a_file_without_the_table_says_so(family, tmp_path):
    with pytest.raises(UnsupportedModelError, match="lacks its n-gram table"):
        Model(rewrite(family("qwen4exp").path, tmp_path / "m.gguf", lambda tensors: tensors.pop(TABLE)))

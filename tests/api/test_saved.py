import hashlib
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
from cache import busy_bytes, token_bytes
from saved_samples import FOLDER, SAMPLES, write_model
from tiny_model import TinyModel

from llamacore import (
    Context,
    ContextOverflowError,
    Model,
    ModelFileError,
    OutOfMemoryError,
    UnsupportedModelError,
)

TOKENS = np.random.default_rng(0).integers(0, 256, 400).tolist()
LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 1}


def saved(model, path, count, **options):
    context = Context(model, **options)
    context.eval(TOKENS[:count])
    context.save(path)
    return context


@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0", ("q4_0", "f16")])
@pytest.mark.parametrize(("count", "size"), [(1, 512), (100, 512), (400, 70)])
def test_a_loaded_context_goes_on_as_the_saved_one_does(tiny, tiny_file, tmp_path, cache_type, count, size):
    context = saved(tiny, tmp_path / "ä b.ctx", count, size=size, keep=9, cache_type=cache_type)
    loaded = Context.load(Model(tiny_file, weights="mapped"), str(tmp_path / "ä b.ctx"))
    assert (loaded.tokens, loaded.size, loaded.dropped) == (context.tokens, size, context.dropped)
    ours, theirs = (each.generate([*TOKENS[:count], 5], **LONG, logprobs=1) for each in (loaded, context))
    assert (ours, ours.usage.cached_tokens) == (theirs, count)


def test_an_empty_context_and_its_policy(tiny, tmp_path):
    Context(tiny, size=5, overflow="error").save(tmp_path / "c")
    with pytest.raises(ContextOverflowError):
        Context.load(tiny, tmp_path / "c").eval(TOKENS[:6])


@pytest.mark.parametrize("order", [(10, 100), (100, 10)])
def test_loading_in_a_new_process(tiny, tiny_file, tmp_path, order):
    expected = [saved(tiny, tmp_path / str(n), n).eval([5]).tobytes().hex() for n in order]
    code = """import sys, llamacore
model = llamacore.Model(sys.argv[1])
for path in sys.argv[2:]:
    print(llamacore.Context.load(model, path).eval([5]).tobytes().hex())"""
    command = [sys.executable, "-c", code, tiny_file, *(tmp_path / str(n) for n in order)]
    assert subprocess.check_output(command, text=True).split() == expected


def test_a_file_holds_nothing_of_the_tokens_that_were_taken_back(tiny, tmp_path):
    saved(tiny, tmp_path / "short", 10)
    longer = saved(tiny, tmp_path / "long", 30)
    longer.truncate(10)
    longer.save(tmp_path / "long")
    assert (tmp_path / "short").read_bytes() == (tmp_path / "long").read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_opens(tiny, version):
    """Its KV cache may be from another instruction set, and a code may have rounded the other way."""
    loaded = Context.load(tiny, FOLDER / f"version-{version}.context")
    fresh = Context(tiny, size=20, keep=3, cache_type=("q8_0", "q4_0"))
    assert (loaded.tokens, len(loaded._state.sequence)) == (list(range(40)), 40)
    assert loaded.eval([5]) == pytest.approx(fresh.eval([*range(40), 5]), abs=0.02)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_cache_of_version_1_is_kept_only_where_it_holds(tmp_path, name):
    sample, path = SAMPLES[name], FOLDER / f"version-1-{name}.context"
    model = Model(write_model(name, tmp_path / "tiny.gguf", sample.keys | sample.added))
    loaded = Context.load(model, path)
    assert (loaded.tokens, len(loaded._state.sequence)) == (list(range(40)), 40 if sample.holds else 0)
    expected = Context(model, size=sample.size).eval([*range(40), 5])
    assert loaded.eval([5]) == pytest.approx(expected, abs=0.02)

    loaded.save(tmp_path / "new")
    again = Context.load(model, tmp_path / "new")
    assert len(again._state.sequence) == 41
    np.testing.assert_array_equal(again.eval([6]), loaded.eval([6]))

    whole = path.read_bytes()
    (tmp_path / "bad").write_bytes(whole[:-40] + bytes([whole[-40] ^ 1]) + whole[-39:])
    with pytest.raises(ModelFileError, match="checksum"):
        Context.load(model, tmp_path / "bad")


def test_a_cache_from_an_outdated_conversion_is_computed_again(tmp_path):
    sample = SAMPLES["window-converted-again-passed"]
    saved(Model(write_model("", tmp_path / "old.gguf", sample.keys)), tmp_path / "c", 40, size=64)
    model = Model(write_model("", tmp_path / "new.gguf", sample.added))
    expected = Context(model, size=64).eval(TOKENS[:41])
    np.testing.assert_array_equal(Context.load(model, tmp_path / "c").eval(TOKENS[40:41]), expected)


def test_every_cut_and_every_changed_byte_is_noticed(tiny_file, tmp_path):
    model, path = Model(tiny_file), tmp_path / "c"
    saved(model, path, 3, cache_type="q4_0")
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(ModelFileError, match=f"cut short.* {at} bytes"):
            Context.load(model, path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(
            (ModelFileError, UnsupportedModelError), match=r"damaged|not a saved context|Upgrade"
        ):
            Context.load(model, path)
    assert busy_bytes(model) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"gap_end": 64},
        {"gap_end": 7},
        {"cached": 101},
        {"cached": 5},
        {"keep": 512},
        {"tokens": 10**9},
        {"size": None},
    ],
)
def test_a_header_that_lies_is_refused(tiny, tmp_path, change):
    saved(tiny, tmp_path / "c", 100)
    whole = (tmp_path / "c").read_bytes()
    (size,) = struct.unpack_from("<I", whole, 12)
    text, rest = json.dumps(json.loads(whole[24 : 24 + size]) | change).encode(), whole[56 + size :]
    front = whole[:12] + struct.pack("<IQ", len(text), 56 + len(text) + len(rest)) + text
    (tmp_path / "c").write_bytes(front + hashlib.sha256(front).digest() + rest)
    with pytest.raises(ModelFileError, match="damaged"):
        Context.load(tiny, tmp_path / "c")


def test_another_model_is_refused_by_name(tiny, tiny_file, tmp_path):
    saved(tiny, tmp_path / "c", 10)
    tuned, stretched = TinyModel(), TinyModel()
    tuned.tensors["blk.1.ffn_up.weight"][0][:] *= 1.001
    stretched.keys["llama.rope.freq_base"] = 20000.0
    for other in (tuned, stretched):
        with pytest.raises(ModelFileError, match=r"another model, 'tiny', and this is 'other'"):
            Context.load(Model(other.write(tmp_path / "other.gguf")), tmp_path / "c")
    assert (
        Context.load(Model(TinyModel().write(tmp_path / "moved.gguf")), tmp_path / "c").tokens == TOKENS[:10]
    )
    with pytest.raises(ModelFileError, match="not a saved context"):
        Context.load(tiny, tiny_file)


def test_loading_evicts_idle_pages_or_names_the_budget(tiny, tiny_file, tmp_path):
    saved(tiny, tmp_path / "c", 100)
    model = Model(tiny_file, cache_bytes=128 * token_bytes(tiny))
    model.generate(TOKENS[200:300], max_tokens=1)
    first, second = Context.load(model, tmp_path / "c"), Context.load(model, tmp_path / "c")
    np.testing.assert_array_equal(first.eval([5]), second.eval([5]))
    with pytest.raises(OutOfMemoryError, match="cache_bytes"):
        Context.load(Model(tiny_file, cache_bytes=64 * token_bytes(tiny)), tmp_path / "c")


def test_saving_never_replaces_the_model(tiny, tmp_path):
    with pytest.raises(ValueError, match="also an input"):
        Context(tiny).save(tiny.path)
    with pytest.raises(FileNotFoundError, match="folder"):
        Context(tiny).save(tmp_path / "missing" / "c")

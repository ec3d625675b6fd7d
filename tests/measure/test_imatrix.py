import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from reference import rms_norm
from tiny_checkpoint import converted, make_checkpoint, read_formats, read_keys, read_tensors
from tiny_model import TinyModel

from llamacore import Model, ModelFileError, imatrix, perplexity, quantize
from llamacore.quantizing.imatrix import ImportanceFile

TEXT = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 200)))


def test_the_file_holds_the_squared_inputs_of_every_matrix(tiny, tmp_path):
    (tmp_path / "letters.txt").write_text(TEXT)
    path = imatrix(tiny, tmp_path / "letters.txt", tmp_path / "imatrix.gguf", context=32, chunks=3)
    keys, tensors, weights = read_keys(path), read_tensors(path), TinyModel().tensors
    assert {key: value for key, value in keys.items() if not key.startswith("GGUF.")} == {
        "general.type": "imatrix",
        "imatrix.datasets": ["letters.txt"],
        "imatrix.chunk_count": 3,
        "imatrix.chunk_size": 32,
        "llamacore.imatrix.version": 1,
    }
    counts = {
        name.removesuffix(".counts"): n.item() for name, n in tensors.items() if name.endswith(".counts")
    }
    assert counts == {name: 96 for name in weights if "norm" not in name and "embd" not in name}
    embedded = np.float64(weights["token_embd.weight"][0][list(TEXT[:96].encode())])
    inputs = rms_norm(embedded, weights["blk.0.attn_norm.weight"][0], 1e-5)
    np.testing.assert_allclose(tensors["blk.0.attn_v.weight.in_sum2"], [(inputs**2).sum(0)], rtol=1e-5)


def test_a_file_of_version_1_opens(tiny, tmp_path):
    kept = Path(__file__).with_name("version-1.imatrix")
    old, new = (
        ImportanceFile(kept),
        ImportanceFile(imatrix(tiny, TEXT, tmp_path / "new", context=32, chunks=3)),
    )
    assert (list(old.means), list(old.centres)) == (list(new.means), list(new.centres))
    for name in new.means:
        np.testing.assert_allclose(old.means[name], new.means[name], rtol=0.01)
        np.testing.assert_allclose(old.centres[name], new.centres[name], atol=0.01)


def test_failures_leave_the_files_alone(tiny, tmp_path):
    text = tmp_path / "text"
    text.write_text(TEXT)
    with pytest.raises(ValueError, match="also an input"):
        imatrix(tiny, text, text, context=32)
    with pytest.raises(FileNotFoundError, match="absent"):
        imatrix(tiny, text, tmp_path / "absent" / "out", context=32, progress=lambda *_: pytest.fail("began"))
    model = TinyModel()
    model.tensors["blk.1.ffn_up.weight"][0][0, 0] = np.nan
    with pytest.raises(ModelFileError, match=r"inputs of blk\.1\.ffn_down\.weight are NaN"):
        imatrix(Model(model.write(tmp_path / "nan.gguf")), text, tmp_path / "out", context=32)
    assert not (tmp_path / "out").exists()


def peer(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs llama.cpp's {program}")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def files(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    model = converted(make_checkpoint(tmp_path / "tiny", tie_word_embeddings=True), quantize="F32")
    return (
        model,
        tmp_path / "text",
        imatrix(Model(model), tmp_path / "text", tmp_path / "ours.gguf", context=64),
    )


def test_llama_cpp_reads_our_file(files, tmp_path):
    model, _, ours = files
    peer("llama-quantize", "--imatrix", ours, model, tmp_path / "with.gguf", "Q4_0", 1)
    peer("llama-quantize", model, tmp_path / "without.gguf", "Q4_0", 1)
    weighted, plain = (
        read_tensors(tmp_path / f"{n}.gguf")["blk.1.ffn_up.weight"] for n in ("with", "without")
    )
    assert not np.array_equal(weighted, plain)


@pytest.mark.parametrize("format", ["gguf", "dat"])
def test_we_read_llama_cpps_file_and_it_agrees_with_ours(files, tmp_path, format):
    model, text, ours = files
    theirs = tmp_path / f"theirs.{format}"
    peer("llama-imatrix", "-m", model, "-f", text, "-c", 64, "-t", 1, "-o", theirs, "--output-format", format)
    expected, found = ImportanceFile(theirs).means, ImportanceFile(ours).means
    assert set(found) - set(expected) == {"token_embd.weight"}
    for name, means in expected.items():
        np.testing.assert_allclose(found[name], means, rtol=0.01)  # both caches round to float16
    assert "Q4_0" in read_formats(quantize(model, tmp_path / "out.gguf", "Q4_0", imatrix=theirs)).values()


def test_perplexity_is_llama_cpps(files):
    model, text, _ = files
    for _ in range(20):  # on a busy machine, it may exit before it has printed its last lines
        log = peer("llama-perplexity", "-m", model, "-f", text, "-c", 64, "-t", 1)
        if estimate := re.search(r"PPL = (\S+) \+/- (\S+)", log):
            break
    assert estimate, log
    expected = tuple(map(float, estimate.groups()))
    result = perplexity(Model(model), text, context=64)
    assert (result.value, result.error) == pytest.approx(expected, rel=0.002)


def test_a_chunk_beyond_longropes_original_length_counts_once(family, tmp_path):
    path = imatrix(Model(family("phi3-longrope").path), TEXT, tmp_path / "out", context=48, chunks=1)
    assert {n.item() for name, n in read_tensors(path).items() if name.endswith(".counts")} == {48}

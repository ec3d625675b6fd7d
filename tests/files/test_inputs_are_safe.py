"""No output replaces an input, and an input that changes meanwhile never gives a mixed model."""

import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_checkpoint import converted, edit, make_checkpoint

import llamacore
from llamacore import Context, Model, ModelFileError
from llamacore.conversion import checkpoint

TEXT = "the 12 " * 20


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMACORE_CACHE", str(tmp_path / "cache"))
    return make_checkpoint(tmp_path / "tiny", dtype=np.float32, shards=2)


@pytest.fixture
def parts(folder, tmp_path):
    reader = gguf.GGUFReader(converted(folder))
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=12)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(tmp_path.glob("split-*"))


def assert_refused(write, inputs, tmp_path):
    assert inputs
    for path in inputs:
        before, soft, hard = path.read_bytes(), tmp_path / "soft", tmp_path / "hard"
        soft.symlink_to(path)
        os.link(path, hard)
        for out in (path, soft, hard):
            with pytest.raises(ValueError, match="also an input"):
                write(out)
        assert path.read_bytes() == before
        soft.unlink()
        hard.unlink()


def test_no_file_of_a_checkpoint_is_overwritten(folder, tmp_path):
    inputs = list(folder.iterdir())
    assert_refused(lambda out: llamacore.convert(folder, out), inputs, tmp_path)
    with Model(folder) as model:
        assert_refused(Context(model).save, inputs, tmp_path)
        assert_refused(lambda out: llamacore.imatrix(model, TEXT, out, context=16), inputs, tmp_path)
    assert llamacore.convert(folder, folder / "tiny.gguf") == llamacore.convert(folder, folder / "tiny.gguf")


def test_no_part_of_a_split_model_is_overwritten(parts, tmp_path):
    assert len(parts) == 2
    text, imatrix = tmp_path / "text", tmp_path / "imatrix"
    text.write_text(TEXT)
    with Model(parts[0]) as model:
        assert_refused(Context(model).save, parts, tmp_path)
        assert_refused(lambda out: llamacore.imatrix(model, text, out, context=16), [*parts, text], tmp_path)
        llamacore.imatrix(model, text, imatrix, context=16)
    for part in parts:
        assert_refused(
            lambda out, part=part: llamacore.quantize(part, out, "Q4_0", imatrix=imatrix),
            [*parts, imatrix],
            tmp_path,
        )


CHANGE_MEANWHILE = """
import os, shutil, sys, llamacore
job, change, source, victim, other, out = sys.argv[1:]
def meanwhile(done, total):
    if done and os.path.exists(other):
        changes = {"copy": shutil.copyfile, "rename": shutil.move, "cut": lambda *_: os.truncate(victim, 0)}
        changes[change](other, victim)
        shutil.rmtree(os.path.dirname(other))
try:
    if job == "open":
        llamacore.Model(source, progress=meanwhile)
    else:
        llamacore.quantize(source, out, "Q8_0", progress=meanwhile)
except llamacore.ModelFileError as error:
    print(error)
"""


@pytest.mark.parametrize("change", ["copy", "rename", "cut"])
@pytest.mark.parametrize("job", ["open", "quantize"])
def test_a_model_that_changes_while_it_is_read(folder, tmp_path, job, change):
    other = shutil.copytree(folder, tmp_path / "other" / "tiny")
    shard = "model-00002-of-00002.safetensors"
    save_file({name: -weight for name, weight in load_file(folder / shard).items()}, other / shard)
    paths = [folder, folder / shard, other / shard]
    if job == "quantize":
        paths = [converted(folder), folder.with_suffix(".gguf"), converted(other)]
        expected = llamacore.quantize(paths[0], tmp_path / "expected.gguf", "Q8_0").read_bytes()
    out = tmp_path / "out.gguf"
    said = subprocess.check_output(
        [sys.executable, "-c", CHANGE_MEANWHILE, job, change, *paths, out], text=True
    )
    if (job, change) == ("quantize", "rename"):  # the open file lives on without its name
        assert out.read_bytes() == expected
    else:
        assert str(paths[1]) in said
        assert "changed" in said
        assert not [*tmp_path.glob("out.gguf"), *tmp_path.glob("cache/**/*.gguf")]


def test_a_tokenizer_that_changes_after_the_config_was_read(folder, monkeypatch):
    add_tokenizer = checkpoint.add_tokenizer

    def too_late(*arguments):
        edit(folder / "tokenizer_config.json", chat_template="another model's")
        add_tokenizer(*arguments)

    monkeypatch.setattr(checkpoint, "add_tokenizer", too_late)
    with pytest.raises(ModelFileError, match=r"tokenizer_config\.json changed"):
        converted(folder)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32-le"])
def test_a_text_in_another_encoding_is_named(tiny, tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding)
    with pytest.raises(ValueError, match="text is not UTF-8.*" + ("UTF-16" if "e" in encoding else "")):
        llamacore.perplexity(tiny, tmp_path / "text", context=16)

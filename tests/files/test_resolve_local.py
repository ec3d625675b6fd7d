import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from families import add_sentence_files
from tiny_checkpoint import age, edit, edit_weights, make_checkpoint, read_keys, read_tensors

from llamacore.errors import ModelFileError
from llamacore.formats.writer import write_gguf
from llamacore.sources.location import HubSource, locate
from llamacore.sources.resolve import resolve


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMACORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "models" / "tiny")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("org/repo-1.7B", ("org/repo-1.7B", None, None)),
        ("org/repo:q4_k_m", ("org/repo", "Q4_K_M", None)),
        ("org/repo/file.gguf", ("org/repo", None, "file.gguf")),
        ("org/repo.GGUF/Q8_0/file.gguf", ("org/repo.GGUF", None, "Q8_0/file.gguf")),
    ],
)
def test_hub_ids(source, expected):
    assert locate(source, None) == HubSource(*expected, "main")


@pytest.mark.parametrize(
    "source",
    [Path("org/repo"), "./org/repo", "../repo", "/org/repo", "~/absent", "x.gguf", "x/y.gguf", "x", "x/y/z"],
)
def test_a_missing_path_is_never_a_hub_id(source):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        locate(source, None)


def test_a_folder_that_exists_makes_a_path(folder):
    assert locate("models/tiny", None) == Path("models/tiny")
    with pytest.raises(FileNotFoundError, match="the folder models exists"):
        locate("models/other", None)


@pytest.mark.parametrize("revision", ["refs/pr/3", "refs%2Fpr%2F3"])
def test_a_url_of_a_pull_request(revision):
    found = locate(f"https://hf.co/org/repo/blob/{revision}/a%20b.gguf", None)
    assert found == HubSource("org/repo", None, "a b.gguf", "refs/pr/3")


def test_another_sites_url_is_refused():
    with pytest.raises(FileNotFoundError, match="download the file and give its path"):
        locate("https://example.invalid/m.gguf", None)


def test_a_folder_with_one_model_stands_for_it(folder):
    (files := Path("files")).mkdir()
    parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    for name in (*parts, "mmproj-m.gguf", "mtp-m.gguf", "._m.gguf", "config.json"):
        (files / name).touch()
    assert resolve("files") == files / parts[0]
    (files / "other.gguf").touch()
    with pytest.raises(ModelFileError, match=r"open one: .*other.gguf"):
        resolve("files")
    (folder / "m.gguf").touch()
    assert locate(folder, None) == folder


def test_a_gguf_path_comes_back_as_given():
    Path("blob").touch()
    Path("x.gguf").symlink_to("blob")
    assert resolve("x.gguf") == Path("x.gguf")


def test_options_that_cannot_take_effect(folder):
    Path("x.gguf").touch()
    for source, options, words in [
        ("x.gguf", {"quantize": "F16"}, "quantize"),
        ("x.gguf", {"revision": "main"}, "revision"),
        (folder, {"revision": "main"}, "revision"),
        (folder, {"quantize": "Q9"}, "Q8_0"),
        (folder / "model.safetensors", {}, "give its folder"),
        ("", {}, "empty"),
    ]:
        with pytest.raises(ValueError, match=words):
            resolve(source, **options)


def test_a_checkpoint_is_converted_once_for_each_mix(folder, tmp_path):
    default, half = resolve(folder), resolve(folder, quantize="f16")
    assert default.is_relative_to(tmp_path / "cache" / "v1" / "local")
    assert read_keys(default)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0
    assert read_keys(half)["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    (folder / "README.md").touch()
    for source, mix, path in [(folder, "Q8_0", default), ("models/tiny", "F16", half)]:
        assert resolve(source, quantize=mix, progress=lambda *_: pytest.fail("converted again")) == path


def test_a_changed_checkpoint_is_converted_again_in_place_of_the_old(folder, tmp_path):
    resolve(folder)
    edit(folder / "tokenizer_config.json", chat_template="new")
    assert read_keys(resolve(folder))["tokenizer.chat_template"] == "new"
    edit_weights(folder, {"model.norm.weight": np.full(64, 3, np.float32)})
    latest = resolve(folder)
    assert np.all(read_tensors(latest)["output_norm.weight"] == 3)
    assert list(tmp_path.rglob("*.gguf")) == [latest]


def test_an_old_conversion_is_made_again_only_if_it_lacks_something(folder, tmp_path):
    windowed = make_checkpoint(tmp_path / "windowed", model_type="mistral", sliding_window=64)
    plain, lacking = age(resolve(folder)), age(resolve(windowed))
    assert resolve(folder, progress=lambda *_: pytest.fail("converted again")) == plain
    assert resolve(windowed) == lacking
    assert read_keys(lacking)["llama.attention.sliding_window"] == 64


def test_changed_prompts_are_converted(folder):
    add_sentence_files(folder)
    for prompts in ({"query": "ask: "}, {"query": "find: "}, {}):
        edit(folder / "config_sentence_transformers.json", prompts=prompts)
        assert read_keys(resolve(folder)).get("llamacore.embedding.prompts", []) == [*prompts.values()]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's convention")
def test_the_default_cache_is_the_platform_s(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMACORE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert resolve(folder).is_relative_to(tmp_path / "xdg" / "llamacore" / "v1")


def test_of_two_processes_one_converts(folder):
    script = """
import sys, time
from llamacore.sources.resolve import resolve
def slowly(done, total):
    if done == 0:
        print("converting")
        time.sleep(0.5)
print(resolve(sys.argv[1], progress=slowly))
"""
    command = [sys.executable, "-c", script, folder]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    lines = [line for child in children for line in child.communicate()[0].splitlines()]
    assert sorted(lines) == [str(resolve(folder))] * 2 + ["converting"]


def test_a_version_1_cache_opens_with_no_network_and_no_heavy_imports(folder, tmp_path, monkeypatch):
    repo = tmp_path / "cache" / "v1" / "hub" / "org--repo"
    repo.mkdir(parents=True)
    write_gguf(
        repo / "abc-Q8_0.gguf",
        {"general.architecture": gguf.GGUFValue("gpt2", gguf.GGUFValueType.STRING)},
        [],
    )
    (repo / "a635f3105f930324.json").write_text('{"files": ["abc-Q8_0.gguf"]}')
    sources = ["org/repo", folder, resolve(folder)]
    script = """
import sys
from llamacore.sources.resolve import resolve
print(*[resolve(source).name for source in sys.argv[1:]])
print(*{"filelock", "gguf", "huggingface_hub", "safetensors", "tqdm"} & set(sys.modules))
"""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    output = subprocess.check_output([sys.executable, "-c", script, *sources], text=True)
    assert output.split() == ["abc-Q8_0.gguf", sources[2].name, sources[2].name]

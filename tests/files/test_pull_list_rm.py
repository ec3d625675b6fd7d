"""On private caches. The Hub client's own scan judges what is left in its cache."""

import hashlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import AWAY, serving
from pictures import picture, question, write_image_model
from tiny_checkpoint import edit, make_checkpoint, read_keys

from llamacore import LlamacoreError, Lora, Model, cached_models, convert, pull, remove_model
from llamacore.cli import main
from llamacore.sources.resolve import resolve

PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
GGUFS = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "README.md", *PARTS]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    yield from serving(tmp_path, monkeypatch)


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "tiny", shards=2)


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        code = main(line.split())
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return run


def names():
    return [model.name for model in cached_models()]


def downloaded():
    """The names of the files in the Hub client's cache, which must be sound and have no stray blob."""
    scan = huggingface_hub.scan_cache_dir("hub")
    assert not scan.warnings
    files = [file for repo in scan.repos for revision in repo.revisions for file in revision.files]
    assert set(Path("hub").resolve().glob("*--*/blobs/*")) <= {file.blob_path for file in files}
    return sorted(file.file_name for file in files)


def on_disk():
    files = [*Path("hub").glob("*--*/blobs/*"), *Path("cache").rglob("*.gguf")]
    return sum(file.stat().st_size for file in files)


def test_a_checkpoint_counts_twice_and_goes_whole(hub, folder, command):
    hub.publish(["README.md"], folder)
    out, err = command("pull https://huggingface.co/org/repo")
    assert (Path(out.strip()), "org/repo is pulled (Q8_0" in err) == (resolve("org/repo"), True)
    assert "up to date" in command("pull -hf org/repo")[1]
    hub.status, hub.requests = AWAY, 0
    [model] = cached_models()
    assert sum(model.downloads.values()) == sum(file.stat().st_size for file in folder.iterdir())
    assert model.conversions == {model.path: model.path.stat().st_size}
    assert command("list")[0].splitlines()[1].split()[:3] == ["org/repo", "Q8_0", model.commit[:7]]
    assert json.loads(command("list --json")[0])[0]["conversions"] == {
        str(model.path): model.path.stat().st_size
    }
    assert on_disk() == remove_model("org/repo", remove_downloads=True)
    assert (names(), list(Path("hub").glob("*--*")), hub.requests) == ([], [], 0)
    assert {path.name for path in Path("cache").rglob("*") if path.is_file()} <= {"lock"}
    assert "not among the cached models" in command("rm org/repo", status=1)[1]


def test_the_hf_flag_means_the_hub_even_beside_a_folder_of_that_name(hub, command):
    hub.publish(GGUFS)
    Path("org/repo").mkdir(parents=True)
    out, _ = command("pull -hf org/repo -hff m-UD-Q4_K_M.gguf")
    assert Path(out.strip()).read_text() == "m-UD-Q4_K_M.gguf at main"


def test_companions_are_pulled_and_go_with_the_last_model_that_needs_them(hub):
    hub.publish(GGUFS)
    pull("org/repo:Q8_0", mmproj=False, draft_head=False)
    assert hub.downloads == PARTS
    assert sum(pull("org/repo").downloads.values()) == on_disk() - sum(len(f"{p} at main") for p in PARTS)
    resolve("org/repo:ud-q4_k_m")
    assert names() == ["org/repo", "org/repo:Q8_0", "org/repo:UD-Q4_K_M"]
    remove_model("org/repo:Q4_K_M", remove_downloads=True)
    with pytest.raises(LlamacoreError, match=r"several cached models.*UD-Q4_K_M"):
        remove_model("org/repo", remove_downloads=True)
    remove_model(f"hf.co/ORG/repo/blob/main/{PARTS[1]}", remove_downloads=True)
    assert downloaded() == ["m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf"]
    remove_model("org/repo", remove_downloads=True)
    assert downloaded() == []


def test_mixes_share_a_checkpoint_and_its_image_encoder(hub, tmp_path):
    write_image_model(tmp_path)
    hub.publish(folder=tmp_path / "idefics3")
    assert len(pull("org/repo", quantize="f32").conversions) == len(pull("org/repo:F16").conversions) == 2
    files, size = downloaded(), resolve("org/repo:F16").stat().st_size
    assert remove_model("org/repo:F16", remove_downloads=lambda _: pytest.fail("asked")) == size
    assert (names(), downloaded()) == (["org/repo:F32"], files)
    hub.requests = 0
    assert (
        Model("org/repo", quantize="F32").generate(question(picture(1)), max_tokens=1, ignore_eos=True).tokens
    )
    remove_model("org/repo", quantize="F32", remove_downloads=True)
    assert (on_disk(), hub.requests) == (0, 0)


def test_without_a_terminal_downloads_stay_until_the_flag_is_given(hub, command, monkeypatch):
    hub.publish(GGUFS)
    path, other = resolve("org/repo"), resolve("org/repo:Q8_0")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    err = command("rm org/repo")[1]
    assert all(text in err for text in (str(path.parent), path.name, "--yes"))
    assert (path.exists(), names()) == (True, ["org/repo:Q8_0"])
    command("rm org/repo --yes")
    assert (path.exists(), other.exists()) == (False, True)


@pytest.mark.parametrize(("typed", "removed"), [("y\n", True), ("\n", False), ("", False)])
def test_a_terminal_is_asked(hub, folder, command, monkeypatch, typed, removed):
    hub.publish(folder=folder)
    conversion = resolve("org/repo")
    monkeypatch.setattr("llamacore.cli.texts.is_terminal", lambda _: True)
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    err = command("rm org/repo")[1]
    assert err.index("config.json") < err.index("[y/N]")
    assert (conversion.exists(), not downloaded()) == (False, removed)


def test_what_others_use_or_made_stays(hub, folder, tmp_path):
    hub.publish(["README.md", "pytorch_model.bin"], folder)
    hub.publish(["NOTES.md"], folder, revision="v2")
    for name, revision in (("pytorch_model.bin", "main"), ("config.json", "v2")):
        huggingface_hub.hf_hub_download("org/repo", name, revision=revision)
    assert names() == []
    with pytest.raises(LlamacoreError, match="not among"):
        remove_model("org/repo", remove_downloads=True)
    snapshot = next(iter(pull("org/repo").downloads)).parent
    (snapshot / "chat_template.jinja").write_text("mine")
    (snapshot / "tokenizer.json").unlink()
    (snapshot / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    [record] = Path("cache").rglob("*.json")
    record.with_name("edited.json").write_text(json.dumps({"files": [str(folder / "config.json")]}))
    shown = {}
    remove_model("org/repo", remove_downloads=lambda files: shown.update(files) or True)
    assert shown[snapshot / "config.json"] == 0
    assert sorted(path.name for path in snapshot.iterdir() if path.exists()) == [
        "chat_template.jinja",
        "pytorch_model.bin",
        "tokenizer.json",
    ]
    kept = huggingface_hub.hf_hub_download("org/repo", "config.json", revision="v2", local_files_only=True)
    assert Path(kept).read_bytes() == (folder / "config.json").read_bytes()


def test_a_cache_without_links(hub):
    hub.publish(["m.gguf"])
    blob = (path := resolve("org/repo")).resolve()
    blob.replace(path)
    assert remove_model("org/repo", remove_downloads=True) == len("m.gguf at main")
    assert downloaded() == []


def test_a_blob_in_the_store_for_all_repositories_is_released(hub):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    hub.publish(["m.gguf"])
    blob, root = resolve("org/repo").resolve(), Path("hub").resolve()
    assert store.publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="a" * 64, cache_dir=root, expected_size=blob.stat().st_size
    )
    content = blob.resolve()
    remove_model("org/repo", remove_downloads=True)
    assert (content.is_relative_to(root / "blobs"), content.exists(), downloaded()) == (True, False, [])


def test_an_update_replaces_the_conversion_under_all_its_names(hub, folder, command):
    hub.publish(folder=folder)
    old, files = resolve("org/repo"), downloaded()
    assert resolve("org/repo:Q8_0") == old
    edit(folder / "tokenizer_config.json", chat_template="new")
    hub.publish(folder=folder)
    assert "--yes" in command("pull org/repo")[1]
    hub.requests = 0
    new = resolve("org/repo")
    assert (read_keys(new)["tokenizer.chat_template"], resolve("org/repo:Q8_0"), hub.requests) == (
        "new",
        new,
        0,
    )
    assert (list(Path("cache").resolve().rglob("*.gguf")), downloaded()) == ([new], sorted(2 * files))
    command("pull org/repo --yes")
    assert (downloaded(), resolve("org/repo")) == (files, new)


@pytest.mark.parametrize("name", ["m-Q4_K_M.gguf", "renamed-Q4_K_M.gguf"])
@pytest.mark.parametrize("pinned", [False, True])
def test_an_update_keeps_only_a_revision_that_was_asked_for(hub, name, pinned):
    hub.publish(["m-Q4_K_M.gguf"])
    hub.revisions["v1"] = hub.revisions["main"]
    old = pull("org/repo")
    if pinned:
        pull("org/repo", revision="v1")
    hub.revisions["main"] = {name: b"new"}
    assert pull("org/repo", remove_downloads=True).path.read_bytes() == b"new"
    assert (old.path.exists(), len(names()), len(downloaded())) == (pinned, 1 + pinned, 1 + pinned)
    if pinned:
        remove_model("org/repo", revision="v1", remove_downloads=True)
        assert (names(), downloaded()) == (["org/repo"], [name])


def test_an_update_leaves_the_downloads_of_other_branches(hub, folder):
    hub.publish(["NOTES.md"], folder, revision="v1")
    hub.publish(folder=folder)
    convert("org/repo", "mine.gguf", revision="v1")
    files = downloaded()
    pull("org/repo", remove_downloads=lambda _: pytest.fail("asked"))
    assert downloaded() == sorted(2 * files)


def test_an_update_leaves_a_commit_that_another_program_got_by_its_tag(hub, folder):
    hub.publish(folder=folder)
    hub.revisions["v1"], old = hub.revisions["main"], pull("org/repo")
    huggingface_hub.hf_hub_download("org/repo", "config.json", revision="v1")
    hub.publish(["NOTES.md"], folder)
    pull("org/repo", remove_downloads=True)
    assert (old.path.exists(), all(map(Path.exists, old.downloads))) == (False, True)
    remove_model("org/repo", remove_downloads=True)
    assert downloaded() == []


def test_a_download_that_was_opened_as_a_local_checkpoint_stays(hub, folder):
    hub.publish(folder=folder)
    snapshot, files = next(iter(pull("org/repo").downloads)).parent, downloaded()
    conversion = resolve(snapshot)
    remove_model("org/repo", remove_downloads=True)
    assert (names(), downloaded(), resolve(snapshot)) == ([str(snapshot)], files, conversion)


def test_a_wrong_consent_is_refused_before_any_download(hub):
    hub.publish(["m.gguf"])
    with pytest.raises(TypeError, match="remove_downloads"):
        pull("org/repo", remove_downloads="no")
    assert not hub.requests


@pytest.mark.parametrize("files", [["adapter_config.json", "adapter_model.safetensors"], ["lora-F16.gguf"]])
@pytest.mark.parametrize("revision", ["main", "v1"])
def test_an_adapter_is_listed_and_goes_with_its_earlier_commits(hub, files, revision):
    for note in ("README.md", "NOTES.md"):
        hub.publish([*files, note], revision=revision)
        lora = Lora("org/repo", revision=revision)
    [listed] = cached_models()
    assert sorted(path.name for path in listed.downloads) == files
    assert Lora(listed.name, revision=revision) == lora
    assert on_disk() == remove_model(listed.name, remove_downloads=True)
    assert (names(), downloaded()) == ([], [])


def test_an_adapter_and_a_checkpoint_in_one_repository_stay_apart(hub, folder):
    files = ["adapter_config.json", "adapter_model.safetensors"]
    hub.publish(files, folder)
    conversion = resolve("org/repo")
    Lora("org/repo")
    assert resolve("org/repo") == conversion
    with pytest.raises(LlamacoreError, match="name one of org/repo, org/repo:Q8_0"):
        remove_model("org/repo")
    remove_model("org/repo:Q8_0", remove_downloads=True)
    assert (names(), downloaded()) == (["org/repo"], files)


@pytest.mark.parametrize("failing", ["GET /api", "HEAD /org", "GET /org"])
def test_an_update_that_fails_says_so_and_loses_nothing(hub, monkeypatch, failing):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.publish(["m.gguf"])
    old = pull("org/repo")
    hub.revisions["main"] = {"m.gguf": b"new"}
    hub.fault = lambda request: request.requestline.startswith(failing) and (503,)
    with pytest.raises(LlamacoreError, match="Cannot get"):
        pull("org/repo", remove_downloads=True)
    assert (cached_models(), resolve("org/repo").read_text()) == ([old], "m.gguf at main")


def test_downloads_that_gave_no_model_can_be_removed(hub, folder):
    hub.publish(PARTS, folder)
    convert("org/repo", "mine.gguf")
    hub.fault = lambda request: "00002-of" in request.path and (403,)
    with pytest.raises(LlamacoreError, match="403"):
        pull("org/repo:Q8_0")
    assert names() == []
    remove_model("org/repo", remove_downloads=True)
    assert (downloaded(), Path("mine.gguf").exists()) == ([], True)


def test_a_local_checkpoint_loses_only_its_conversions(folder, command):
    command("pull tiny")
    half, files = resolve(folder, quantize="F16"), set(folder.iterdir())
    assert [(each.name, each.mix, each.downloads) for each in cached_models()] == [
        (str(folder), mix, {}) for mix in ("F16", "Q8_0")
    ]
    shutil.copy(half, "mine.gguf")
    assert "your own files" in command("rm mine.gguf --yes", status=1)[1]
    command("rm tiny --quantize q8_0 --yes")
    assert ([each.path for each in cached_models()], set(folder.iterdir())) == ([half], files)
    shutil.rmtree(folder)
    command(f"rm {folder}")
    assert (names(), Path("mine.gguf").exists()) == ([], True)


def test_the_first_releases_cache_is_listed_and_removed(hub):
    def write(name, text="GGUF"):
        (path := Path("cache/v1", name).absolute()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    hub.publish(GGUFS)
    file = huggingface_hub.hf_hub_download("org/repo", "m-Q4_K_M.gguf")
    request = hashlib.sha256(b'["main", "Q4_K_M", null, null]').hexdigest()[:16]
    write(f"hub/org--repo/{request}.json", json.dumps({"files": [file]}))
    write("hub/org--repo/damaged.json", "{")
    write("hub/org--old/abc-Q8_0.gguf")
    write("hub/org--old/a635f3105f930324.json", '{"files": ["abc-Q8_0.gguf"]}')
    local = write("local/0123456789abcdef/fedcba9876543210-Q8_0.gguf")
    assert set(names()) == {os.fspath(local), "org/old", "org/repo:Q4_K_M"}
    for name in names():
        remove_model(name, remove_downloads=True)
    assert (names(), on_disk()) == ([], 0)

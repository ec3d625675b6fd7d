"""The real Hub client, against a server on the loopback interface."""

import shutil
import time

import gguf
import huggingface_hub
import pytest
from draft_heads import split, write_with_head
from families import add_sentence_files
from huggingface_hub import constants
from mock_hub import AWAY, serving
from pictures import picture, question, write_image_model
from rewriting import rewrite
from tiny_checkpoint import BYTE_LEVEL, age, edit, make_checkpoint, read_keys

from llamacore import Lora, Model
from llamacore.errors import LlamacoreError, UnsupportedModelError
from llamacore.prepare import convert
from llamacore.sources.cache import may_be_outdated
from llamacore.sources.resolve import resolve

PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
GGUFS = ["m-Q4_K_M.gguf", "m.Q4_K.gguf", "m-f16.gguf", "m-BF16.gguf", "mmproj-m-f16.gguf", *PARTS]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    yield from serving(tmp_path, monkeypatch)


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "tiny", shards=2)


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":Q4_K", ["m.Q4_K.gguf"]),
        (":F16", ["m-f16.gguf"]),
        ("/m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", PARTS),
        (f"/{PARTS[1]}", PARTS),
    ],
)
def test_only_the_gguf_asked_for_is_downloaded(hub, suffix, files):
    hub.publish(GGUFS)
    path = resolve(f"org/repo{suffix}")
    assert hub.downloads == files
    assert path.as_posix().endswith(files[0])
    assert [part.read_text() for part in sorted(path.parent.iterdir())] == [f"{f} at main" for f in files]


@pytest.mark.parametrize(
    "other",
    [
        *(
            f"{folder}{head}-m-Q8_0.gguf"
            for head in ("mtp", "eagle3", "dflash", "dspark")
            for folder in ("", "x/")
        ),
        "MTP/m-Q8_0.gguf",
        "m-UD-Q8_0.gguf",
        "UD-Q8_0/m-UD-Q8_0.gguf",
    ],
)
def test_the_model_with_the_exact_name_wins(hub, other):
    hub.publish([other, "m-Q8_0.gguf"])
    assert resolve("org/repo:Q8_0").read_text() == "m-Q8_0.gguf at main"
    assert resolve(f"org/repo/{other}").read_text() == f"{other} at main"


def test_a_draft_head_never_stands_in_for_the_model(hub, tmp_path):
    hub.publish(["mtp-m-Q8_0.gguf", "m-UD-Q4_K_M.gguf"])
    with pytest.raises(LlamacoreError, match="no GGUF model named Q8_0"):
        resolve("org/repo:Q8_0")
    model = resolve("org/repo:Q4_K_M")
    [record] = (tmp_path / "cache").rglob("*.json")
    edit(record, files=[str(resolve("org/repo/mtp-m-Q8_0.gguf"))])  # as the first release could leave it
    assert resolve("org/repo:Q4_K_M") == model


def test_several_mixes_without_the_usual_one_are_listed(hub):
    hub.publish(GGUFS[1:])
    with pytest.raises(LlamacoreError, match=r"several GGUF models.*org/repo:MIX.*m-f16.gguf"):
        resolve("org/repo")


@pytest.mark.parametrize(
    ("url", "content"),
    [
        ("https://huggingface.co/org/repo", "m-Q4_K_M.gguf at main"),
        ("https://huggingface.co/org/repo/?local-app=llama.cpp#usage", "m-Q4_K_M.gguf at main"),
        ("https://huggingface.co/org/repo?show_file_info=m-f16.gguf", "m-f16.gguf at main"),
        ("https://huggingface.co/org/repo/tree/v2", "m-Q4_K_M.gguf at v2"),
        ("https://huggingface.co/org/repo/tree/v2/Q8_0", f"{PARTS[0]} at v2"),
        ("https://huggingface.co/org/repo/blob/v2/m%2Df16.gguf", "m-f16.gguf at v2"),
        (f"https://huggingface.co/org/repo/resolve/main/{PARTS[1]}?download=true", f"{PARTS[0]} at main"),
        ("hf.co/org/repo:bf16", "m-BF16.gguf at main"),
        ("hf.co/org/repo:latest", "m-Q4_K_M.gguf at main"),
        ("huggingface.co/org/repo/m-f16.gguf", "m-f16.gguf at main"),
    ],
)
def test_the_hubs_urls_open(hub, tmp_path, url, content):
    (tmp_path / "org").mkdir()
    hub.publish(GGUFS)
    hub.publish(GGUFS, revision="v2")
    assert resolve(url).read_text() == content


def test_a_lone_model_needs_no_name(hub):
    hub.publish([*PARTS, "mmproj.gguf", "README.md"])
    assert resolve("org/repo").as_posix().endswith(PARTS[0])


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        ("hf.co/org/repo/blob/main/config.json", {}, ValueError, "not the address of a model"),
        ("https://huggingface.co/datasets/org/repo", {}, ValueError, "not the address of a model"),
        ("https://hf.co/org/repo/tree/v2", {"revision": "v3"}, ValueError, "'v2', and revision is 'v3'"),
        ("org/repo:Q2_K", {}, LlamacoreError, "no GGUF model named Q2_K.*m-Q4_K_M.gguf"),
        ("org/repo/x.gguf", {}, LlamacoreError, "no GGUF model named x.gguf"),
        ("org/repo:Q8_0", {}, LlamacoreError, "lacks .*00003-of-00003"),
        ("org/other", {}, LlamacoreError, "org/other.*no such repository"),
        ("org/repo", {"revision": "v9"}, LlamacoreError, "no revision 'v9'"),
        ("org/repo", {"quantize": "F16"}, ValueError, "ask for org/repo:F16"),
        ("org/repo:F16", {"quantize": "F16"}, ValueError, "only to a checkpoint"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(hub, source, options, error, words):
    hub.publish(GGUFS[:-1])
    with pytest.raises(error, match=words):
        resolve(source, **options)
    assert hub.downloads == []


def test_a_hub_that_refuses_or_is_away(hub, monkeypatch):
    def fails(words):
        with pytest.raises(LlamacoreError, match=f"org/repo.*{words}") as caught:
            resolve("org/repo")
        assert "\n" not in str(caught.value)

    hub.publish(["m.gguf"])
    hub.gated = True
    fails("gated.*HF_TOKEN")
    hub.status = 503
    fails("503; try again later")
    hub.status = AWAY
    fails("connection failed")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails("HF_HUB_OFFLINE")


PAGE = {"Content-Type": "text/html"}, b"<html>Please log in to the network</html>"


@pytest.mark.parametrize(
    ("request_line", "answer", "words"),
    [
        ("GET /api", (200, *PAGE), "proxy.*HTTPS_PROXY"),
        ("GET /api", (200, {}, b"[]"), "proxy.*HTTPS_PROXY"),
        ("GET /api", (403, *PAGE), "403.*proxy"),
        ("HEAD /org", (200, *PAGE), "proxy.*HTTPS_PROXY"),
        ("GET /org", (200, *PAGE), "wrong size; try again"),
        ("GET /org", (200, {}, b"m.gg"), "wrong size; try again"),
        ("GET /org", (200, {"Content-Length": 14}, b""), "connection failed.*try again"),
        ("GET /api", (429, {"Retry-After": 42}), "rate limit.*in 42 seconds.*HF_TOKEN"),
        ("HEAD /org", (429,), "rate limit.*few minutes"),
        ("GET /org", (429,), "rate limit.*few minutes"),
    ],
)
def test_a_failure_names_its_cause_and_a_second_try_works(hub, monkeypatch, request_line, answer, words):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client waits between its own tries
    hub.publish(["m.gguf"])
    hub.fault = lambda request: request.requestline.startswith(request_line) and answer
    with pytest.raises(LlamacoreError, match=f"org/repo.*{words}"):
        resolve("org/repo")
    hub.fault = lambda request: None
    assert resolve("org/repo").read_text() == "m.gguf at main"


def test_a_failure_of_xet_says_how_to_do_without_it(hub, tmp_path, monkeypatch):
    pytest.importorskip("hf_xet")
    url = constants.ENDPOINT

    def through_xet(request):
        if request.command == "HEAD":
            file = {"X-Repo-Commit": "c" * 40, "ETag": "e" * 64, "Content-Length": 14}
            return 200, file | {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{url}/token"}
        if request.path == "/token":
            return 200, {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**40}
        return None

    hub.publish(["m.gguf"])
    hub.fault = through_xet
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with pytest.raises(LlamacoreError, match=r"Xet transfer failed.*HF_HUB_DISABLE_XET=1"):
        resolve("org/repo")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    assert resolve("org/repo").read_text() == "m.gguf at main"


def test_what_a_progress_function_raises_comes_through(hub):
    hub.publish(["m.gguf"])
    with pytest.raises(ZeroDivisionError):
        resolve("org/repo", progress=lambda done, total: 1 / (total - done))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("downloaded", [True, False])
def test_an_old_conversion_that_lacks_nothing_is_kept(hub, folder, tmp_path, downloaded):
    hub.publish(folder=folder)
    entry = age(resolve("org/repo"))
    if not downloaded:
        shutil.rmtree(tmp_path / "hub")
    hub.requests, hub.downloads = 0, []
    assert resolve("org/repo", progress=lambda *_: pytest.fail("converted again")) == entry
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert bool(hub.requests) != downloaded
    hub.status = AWAY
    assert resolve("org/repo") == entry


@pytest.mark.parametrize("downloaded", [True, False])
def test_an_old_conversion_that_lacks_its_window_is_made_again(hub, tmp_path, downloaded, recwarn):
    hub.publish(folder=make_checkpoint(tmp_path / "tiny", model_type="mistral", sliding_window=64))
    keys = read_keys(resolve("org/repo"))
    entry = age(resolve("org/repo"))
    hub.status = AWAY
    if not downloaded:
        shutil.rmtree(tmp_path / "hub")
        with pytest.warns(UserWarning, match="may lack.*connection failed"):
            assert read_keys(resolve("org/repo"))["llama.context_length"] == 64
        hub.status = 200
    assert resolve("org/repo") == entry
    assert read_keys(entry) == keys
    assert not [warning for warning in recwarn if "may lack" in str(warning.message)]


@pytest.mark.parametrize(("name", "checked"), [("Qwen3-0.6B", False), ("Qwen3-Reranker-0.6B", True)])
def test_a_reranker_that_was_converted_as_a_chat_model_is_checked_again(family, tmp_path, name, checked):
    entry = tmp_path / f"Qwen--{name}" / "commit-Q8_0.gguf"
    entry.parent.mkdir()
    rewrite(family("qwen3").path, entry, keys={"qwen3.context_length": 40960})
    assert may_be_outdated(entry) == checked


def test_the_prompts_that_the_first_release_left_on_the_hub_are_fetched(hub, folder, tmp_path):
    add_sentence_files(folder)
    edit(folder / "config_sentence_transformers.json", prompts={"query": "ask: "})
    hub.publish(folder=folder)
    age(resolve("org/repo"))
    for path in (tmp_path / "hub").rglob("config_sentence_transformers.json"):
        path.unlink()
    hub.status = AWAY
    with pytest.warns(UserWarning, match="may lack"):
        resolve("org/repo")
    hub.status = 200
    assert read_keys(resolve("org/repo"))["llamacore.embedding.prompts"] == ["ask: "]


def test_a_checkpoint_is_fetched_and_converted_once(hub, folder, tmp_path, monkeypatch):
    hub.publish(["pytorch_model.bin", "consolidated.safetensors", "original/config.json", "m.gguf"], folder)
    path = resolve("org/repo")
    assert sorted(hub.downloads) == sorted(file.name for file in folder.iterdir())
    keys = read_keys(path)
    assert (keys["general.name"], keys["general.file_type"]) == ("repo", gguf.LlamaFileType.MOSTLY_Q8_0)
    assert resolve("org/repo:Q8_0", progress=lambda *_: pytest.fail("converted again")) == path

    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setenv("LLAMACORE_CACHE", str((tmp_path / "cache").rename(tmp_path / "moved")))
    hub.requests = 0
    assert read_keys(resolve("org/repo")) == keys
    assert hub.requests == 0


def test_what_was_downloaded_serves_other_requests_offline(hub, folder, tmp_path):
    hub.publish(GGUFS, folder)
    online = convert("org/repo", tmp_path / "out.gguf", quantize="F32")
    ready_made = resolve("org/repo:Q4_K_M")
    hub.status = AWAY
    assert resolve("org/repo", quantize="F32").read_bytes() == online.read_bytes()
    assert resolve("org/repo/m-Q4_K_M.gguf") == ready_made


def test_offline_no_other_gguf_stands_in(hub):
    hub.publish(GGUFS)
    resolve("org/repo:F16")
    hub.status = AWAY
    for source in ("org/repo", "org/repo:Q4_K_M"):
        with pytest.raises(LlamacoreError, match="connection failed"):
            resolve(source)


def test_revisions_are_cached_apart(hub):
    hub.publish(["m.gguf"])
    hub.publish(["m.gguf"], revision="v2")
    for _ in range(2):
        assert resolve("org/repo").read_text() == "m.gguf at main"
        assert resolve("org/repo", revision="v2").read_text() == "m.gguf at v2"


def test_a_deleted_part_or_a_damaged_record_is_repaired(hub, tmp_path):
    hub.publish(PARTS)
    path = resolve("org/repo")
    last = max(path.parent.iterdir())
    last.unlink()
    assert resolve("org/repo") == path
    assert last.exists()
    next((tmp_path / "cache").rglob("*.json")).write_text("{")
    assert resolve("org/repo") == path


def test_no_weights_are_downloaded_in_vain(hub, folder, tmp_path):
    hub.publish(folder=folder)
    with pytest.raises(ValueError, match="Q9"):
        resolve("org/repo", quantize="Q9")
    hub.publish(folder=make_checkpoint(tmp_path / "other", model_type="mamba"))
    with pytest.raises(UnsupportedModelError, match="mamba"):
        resolve("org/repo")
    hub.publish(["config.json", "pytorch_model.bin"])
    with pytest.raises(UnsupportedModelError, match="pickle"):
        resolve("org/repo")
    assert all(name.endswith(".json") for name in hub.downloads)


def test_progress_governs_downloads(hub, capfd):
    hub.publish(GGUFS)
    disabled = huggingface_hub.utils.are_progress_bars_disabled()
    calls = []
    size = resolve("org/repo:F16", progress=lambda *call: calls.append(call)).stat().st_size
    assert calls == [(0, size), (size, size)]
    resolve("org/repo:BF16", progress=False)
    resolve("org/repo:Q4_K")
    assert capfd.readouterr() == ("", "")
    resolve("org/repo:Q4_K_M", progress=True)
    assert "Downloading m-Q4_K_M.gguf: 100%" in capfd.readouterr().err
    assert huggingface_hub.utils.are_progress_bars_disabled() == disabled


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sign", ["vocabulary", "long context"])
def test_an_old_conversion_that_can_lack_nothing_needs_no_hub(hub, folder, tmp_path, sign):
    if sign == "vocabulary":
        steps = [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]
        edit(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    else:
        edit(folder / "config.json", max_position_embeddings=32768)
    hub.publish(folder=folder)
    entry = age(resolve("org/repo"))
    shutil.rmtree(tmp_path / "hub")
    hub.requests = 0
    assert (resolve("org/repo"), hub.requests) == (entry, 0)


def test_a_repositorys_draft_head_is_downloaded_once_and_only_if_wanted(hub, tmp_path):
    (files := tmp_path / "files").mkdir()
    model, head = split(write_with_head("qwen35moe", tmp_path / "small"), files)
    hub.publish(folder=files)
    assert not Model("org/repo", draft_head=None)._runtime.engine.traits.draft_head
    assert hub.downloads == [model.name]
    hub.status = 503
    with pytest.warns(UserWarning, match="without its draft head.*Cannot get org.repo"):
        Model("org/repo")
    hub.status = 200
    assert Model("org/repo")._runtime.engine.traits.draft_head
    requests = hub.requests
    assert Model("org/repo")._runtime.engine.traits.draft_head
    assert (hub.downloads, hub.requests) == ([model.name, head.name], requests)


def test_a_published_image_encoder_is_fetched_at_the_first_image(hub, tmp_path):
    (files := tmp_path / "files").mkdir()
    write_image_model(tmp_path).rename(files / "m-F32.gguf")
    (tmp_path / "mmproj.gguf").rename(files / "mmproj-F16.gguf")
    hub.publish(["mmproj-BF16.gguf"], files)
    model = Model("org/repo")
    model.generate("Text", max_tokens=1)
    assert (model.takes_images, hub.downloads) == (True, ["m-F32.gguf"])
    reply = model.generate(question(picture(1)), max_tokens=4, seed=1)
    assert hub.downloads == ["m-F32.gguf", "mmproj-F16.gguf"]
    hub.requests = 0
    assert Model("org/repo").generate(question(picture(1)), max_tokens=4, seed=1).tokens == reply.tokens
    assert hub.requests == 0


def test_a_checkpoints_image_encoder_is_converted_at_the_first_image(hub, tmp_path):
    options = {"max_tokens": 4, "seed": 1, "logprobs": 1}
    expected = Model(write_image_model(tmp_path)).generate(question(picture(1)), **options).logprobs
    hub.publish(folder=tmp_path / "idefics3")
    for count, source in enumerate(("org/repo", tmp_path / "idefics3")):
        model = Model(source, quantize="F32")
        assert model.takes_images
        assert len(list(tmp_path.glob("cache/**/*mmproj*"))) == count
        assert model.generate(question(picture(1)), **options).logprobs == expected
    shutil.rmtree(tmp_path / "hub")
    hub.requests = 0
    assert Model("org/repo", quantize="F32").generate(question(picture(1)), **options).logprobs == expected
    assert hub.requests == 0

    convert(tmp_path / "idefics3", "text.gguf", mmproj=None)
    convert(tmp_path / "idefics3", "both.gguf")
    assert [Model(name).takes_images for name in ("text.gguf", "both.gguf")] == [False, True]


def test_an_adapter_is_downloaded_as_peft_or_as_gguf(hub):
    files = ["adapter_config.json", "adapter_model.safetensors"]
    hub.publish([*files, "optimizer.pt", "adapter.gguf"])
    hub.publish(["adapter.gguf"], revision="converted")
    lora = Lora("org/repo", 0.5)
    assert sorted(path.name for path in lora.path.iterdir()) == sorted(hub.downloads) == files
    assert Lora("org/repo/adapter.gguf").path.read_text() == "adapter.gguf at main"
    assert Lora("org/repo", revision="converted").path.read_text() == "adapter.gguf at converted"
    hub.status = AWAY
    assert Lora("org/repo", 0.5) == lora

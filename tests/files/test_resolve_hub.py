"""The real Hub client, against a server on the loopback interface."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import huggingface_hub
import pytest
from huggingface_hub import constants
from tiny_checkpoint import make_checkpoint, read_keys

from llamacore.errors import LlamacoreError, UnsupportedModelError
from llamacore.prepare import convert
from llamacore.sources.resolve import resolve

AWAY = None  # in place of a status: hang up without an answer
PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
GGUFS = ["m-Q4_K_M.gguf", "m.Q4_K.gguf", "m-f16.gguf", "m-BF16.gguf", "mmproj-m-f16.gguf", *PARTS]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/?]+).*", self.path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        match = listing or download
        if hub.status is AWAY:
            return None
        if hub.status != 200:
            return self.answer(hub.status)
        if not match or match[1] != "org/repo":
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if match[2] not in hub.revisions:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.revisions[match[2]]
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if listing:
            info = {"id": match[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, body=json.dumps(info).encode())
        if hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(match[3])
        body = files[match[3]]
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.downloads, self.requests, self.status, self.gated = {}, [], 0, 200, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, names=(), folder=None, revision="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} if folder else {}
        self.revisions[revision] = files | {name: f"{name} at {revision}".encode() for name in names}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = Hub()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LLAMACORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()  # the client reads the proxy settings when it opens one
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "tiny", shards=2)


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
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


def test_a_lone_model_needs_no_name(hub):
    hub.publish([*PARTS, "mmproj.gguf", "README.md"])
    assert resolve("org/repo").as_posix().endswith(PARTS[0])


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        ("org/repo", {}, LlamacoreError, "several GGUF models.*org/repo:MIX.*m-Q4_K_M.gguf"),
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

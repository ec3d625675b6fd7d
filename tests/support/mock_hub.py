"""A Hub on the loopback interface, for the real client, with private caches."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
from huggingface_hub import constants

AWAY = None  # in place of a status: hang up without an answer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/?]+).*", self.path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        match = listing or download
        if answer := hub.fault(self):
            return self.answer(*answer)
        if hub.status is AWAY:
            return None
        if hub.status != 200:
            return self.answer(hub.status)
        if not match or match[1] != "org/repo":
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commits = {hashlib.sha1(repr(files).encode()).hexdigest(): files for files in hub.revisions.values()}
        files = (hub.revisions | commits).get(match[2])
        if files is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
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
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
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
        self.fault = lambda request: None  # may give (status, headers, body) in place of the true answer
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, names=(), folder=None, revision="main"):
        paths = folder.rglob("*.*") if folder else []
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.revisions[revision] = files | {name: f"{name} at {revision}".encode() for name in names}


def serving(tmp_path, monkeypatch):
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

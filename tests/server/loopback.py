"""Servers on a loopback port of their own, and plain ways to talk to them."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from llamacore.server import create_app
from llamacore.server.listener import listen

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 10**9, "ignore_eos": True}
SHIFTS = {"overflow": "shift"}  # the defaults of a server on which a reply can be endless


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        *blocks, rest = self.data.decode().split("\n\n")
        assert rest == ""
        texts = [block.removeprefix("data: ") for block in blocks]
        return [text if text == "[DONE]" else json.loads(text) for text in texts]

    def error(self, status):
        """Checks the status and OpenAI's shape."""
        assert (self.status, self.headers["content-type"]) == (status, "application/json"), self.data
        assert list(self.json["error"]) == ["message", "type", "param", "code"]
        return self.json["error"]


class Peer:
    def __init__(self, port, prefix=""):
        self.port, self.prefix, self.url = port, prefix, f"http://127.0.0.1:{port}{prefix}"

    def client(self, kind=openai.OpenAI, key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def start(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection. A dict is sent as JSON, and an iterator in chunks."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), self.prefix + path, data, headers)
        return connection

    def ask(self, *arguments, **keywords):
        with closing(self.start(*arguments, **keywords)) as connection:
            return finish(connection)

    def stalled(self, body):
        """A stream that nobody reads, with little room for it on the way."""
        connection = self.connect()
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.sock.connect(("127.0.0.1", self.port))
        connection.request("POST", TEXT, json.dumps(body | {"stream": True}))
        return connection

    def samples(self):
        families = text_string_to_metric_families(self.ask("/metrics").data.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"llamacore_{name}" and labels.items() <= sample.labels.items()
        )


def finish(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


@contextmanager
def hosting(app, prefix=""):
    """In a thread. Small send buffers let a slow reader be felt at once."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=5))
    with listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32768)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Peer(listener.getsockname()[1], prefix)
        finally:
            server.should_exit = True
            thread.join()


def serving(model, **settings):
    return hosting(create_app(model, **settings))


@contextmanager
def command(*flags, env=None):
    """`llamacore serve`, once it has said where it listens."""
    line = [sys.executable, "-m", "llamacore", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            greeting = process.stderr.readline()
            assert " at http://127.0.0.1:" in greeting, greeting
            yield process, Peer(int(greeting.rpartition(":")[2]))
        finally:
            process.kill()


def forced(text):
    """A grammar that allows this text alone."""
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}

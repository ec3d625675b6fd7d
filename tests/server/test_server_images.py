"""Images through the server and the command line."""

import base64
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from loopback import CHAT, finish, serving, until
from pictures import picture, question, write_image_model
from PIL import Image

from llamacore import Model

GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_image_model(tmp_path_factory.mktemp("images")))


@pytest.fixture(scope="module")
def peer(model):
    with serving(model) as peer:
        yield peer


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(picture(1)).save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


def asking(url):
    part = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def url_of(data):
    return f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"


def test_openais_client_gets_the_librarys_reply_to_a_large_photo(peer, model, photo):
    messages = asking(url_of(photo.read_bytes() + bytes(4 << 20)))
    reply = peer.client().chat.completions.create(model="any", messages=messages, **GREEDY)
    expected = model.generate(question(photo, "What?"), **GREEDY)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    assert str(64 << 20) in peer.ask(CHAT, b"", {"Content-Length": str(65 << 20)}).error(413)["message"]


def test_no_address_is_fetched_and_no_path_is_read(peer, photo):
    for url in (f"{peer.url}/health", str(photo), photo.as_uri(), url_of(photo.read_bytes()[:300]), 7):
        assert "messages[0]" in peer.ask(CHAT, {"messages": asking(url)}).error(400)["message"]
    assert peer.metric("requests_total", route="/health") == 0
    path = [{"role": "user", "content": [{"type": "image", "image": str(photo)}]}]
    assert peer.ask(CHAT, {"messages": path}).error(400)["param"] == "messages[0].content[0]"
    assert peer.ask("/v1/completions", {"prompt": path}).error(400)["param"].startswith("prompt")


def test_images_are_decoded_one_request_at_a_time_even_if_a_client_leaves(peer, photo, monkeypatch):
    calls, go_on, astream = [], threading.Event(), Model.astream

    def slow(*arguments, **options):
        calls.append(go_on.is_set())
        assert go_on.wait(20)
        return astream(*arguments, **options)

    monkeypatch.setattr(Model, "astream", slow)
    body = {"messages": asking(url_of(photo.read_bytes()))} | GREEDY
    with closing(peer.start(CHAT, body)):
        until(lambda: calls)
    with closing(peer.start(CHAT, body)) as second:
        until(lambda: peer.metric("queue") == 2 and peer.ask("/tokenize", {"content": "a"}).status == 200)
        assert peer.metric("queue") == 2
        go_on.set()
        assert finish(second).status == 200
    assert calls == [False, True]


def test_a_text_model_refuses_images_and_large_bodies(tiny, photo):
    with serving(tiny) as peer:
        error = peer.ask(CHAT, {"messages": asking(url_of(photo.read_bytes()))}).error(400)
        assert "has no image encoder" in error["message"]
        assert str(4 << 20) in peer.ask(CHAT, b"", {"Content-Length": str(5 << 20)}).error(413)["message"]


def test_the_commands_images_go_with_the_first_message(model, photo):
    line = [
        sys.executable,
        "-m",
        "llamacore",
        "chat",
        "-m",
        model.path,
        "--image",
        photo,
        "-n",
        "8",
        "--temp",
        "0",
    ]
    done = subprocess.run(line, input=b"What?\nWhy?\n", capture_output=True, check=True)
    chat = model.chat()
    first, second = chat.send("What?", images=[photo], **GREEDY), chat.send("Why?", **GREEDY)
    assert done.stdout.decode() == f"{first}\n{second}\n"

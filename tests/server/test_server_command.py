"""`llamacore serve`."""

import os
import signal
import socket
import sys
from contextlib import closing
from threading import Thread

import pytest
from loopback import TEXT, Peer, command, finish, until

from llamacore.cli import main
from llamacore.server import serve


def refuses_connections(peer):
    try:
        socket.create_connection(("127.0.0.1", peer.port)).close()
    except ConnectionError:
        return True
    return False


def test_llama_cpp_s_flags_and_sigterm(tiny, tiny_file):
    flags = ["-ngl", 0, "-t", 3, "-c", 4096, "-b", 2048, "--mlock", "-m", tiny_file]
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 1500}
    with command(*flags) as (process, peer):
        [card] = peer.ask("/v1/models").json["data"]
        assert (card["id"], card["max_model_len"]) == ("tiny", 4096)
        peer.ask("/health", headers={"Host": "site.example"}).error(403)
        # This stream is more than the buffers hold, so it cannot end before it is read.
        with closing(peer.stalled({"prompt": "a", "logprobs": 20, "n": 6} | options)) as connection:
            until(lambda: peer.metric("completion_tokens_total") > 0)
            process.send_signal(signal.SIGTERM)
            until(lambda: refuses_connections(peer))
            assert process.poll() is None
            *events, last = finish(connection).events
        assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 6 * 1500
        assert (last, process.wait(20), process.stderr.read()) == ("[DONE]", 0, "")


def test_the_serving_flags_take_effect_and_ctrl_c_is_quiet(tiny_file):
    flags = ["-a", "mine", "--max-n", 2, "--cors-origin", "*", "--allowed-host", "site.example"]
    flags += ["-c", 64, "--context-shift"]
    with command("-m", tiny_file, *flags, env=os.environ | {"LLAMACORE_API_KEY": "k"}) as (process, peer):
        headers = {"Authorization": "Bearer k", "Host": "site.example", "Origin": "https://a.example"}
        answer = peer.ask(TEXT, {"prompt": "a" * 60, "n": 2, "ignore_eos": True}, headers)
        assert answer.json["usage"]["completion_tokens"] == 2 * 16
        assert (answer.json["model"], answer.headers["access-control-allow-origin"]) == ("mine", "*")
        assert peer.ask(TEXT, {"prompt": "a", "n": 3}, headers).error(400)["param"] == "n"
        peer.ask(TEXT, {"prompt": "a"}).error(401)
        process.send_signal(signal.SIGINT)
        assert (process.wait(20), process.stderr.read().strip()) == (130, "")


def test_several_models_with_sampling_flags_as_defaults(tiny, tiny_file, family):
    flags = [tiny_file, "-m", family("bert-sentence").path, "-m", tiny_file, "-a", "a", "-a", "e", "-a", "b"]
    flags += ["-c", 1024, "--temp", 1.5, "--top-k", 3, "-s", 7, "-n", 9, "-l", "120+99", "--max-models", 2]
    with command(*flags) as (process, peer):

        def text(**fields):
            return peer.ask(TEXT, {"prompt": "a"} | fields).json["choices"][0]["text"]

        options = {"temperature": 1.5, "top_k": 3, "seed": 7, "max_tokens": 9}
        assert (text(model="a"), text(model="b")) == ("x" * 9, tiny.generate("a", **options).text)
        assert text(model="b", top_k=50) == tiny.generate("a", **options | {"top_k": 50}).text
        assert peer.ask("/v1/embeddings", {"input": "a"}).json["model"] == "e"
        cards = [(card["max_model_len"], card["loaded"]) for card in peer.ask("/v1/models").json["data"]]
        assert cards == [(1024, False), (128, True), (1024, True)]
        process.terminate()
        assert (process.wait(20), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "./missing.gguf"], "two models are named"),
        (["-m", "./other.gguf", "-a", "one"], "once for each model"),
        (["-n", "-2"], "-n must be"),
    ],
)
def test_flags_that_do_not_go_together(capsys, flags, cause):
    with pytest.raises(SystemExit):
        main(["serve", "-m", "./missing.gguf", "--port", "0", *flags])
    assert cause in capsys.readouterr().err


def test_serve_from_python_leaves_the_model_and_the_signal_handler(tiny):
    handler, answers = signal.getsignal(signal.SIGTERM), []

    def visit(url):
        try:
            answers.append(Peer(int(url.rpartition(":")[2])).ask(TEXT, {"prompt": "a", "seed": 1}).json)
        finally:
            signal.raise_signal(signal.SIGTERM)

    serve(tiny, port=0, alias="mine", on_ready=lambda url: Thread(target=visit, args=[url]).start())
    [answer] = answers
    assert answer["model"] == "mine"
    assert answer["choices"][0]["text"] == tiny.generate("a", seed=1, max_tokens=16).text
    assert signal.getsignal(signal.SIGTERM) is handler


def failure(capsys, *flags):
    """The model is missing, so any other error was found before it would load."""
    port = [] if "--port" in flags else ["--port", "0"]
    assert main(["serve", "-m", "./missing.gguf", *port, *map(str, flags)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


def test_a_port_in_use_is_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure(capsys, "--port", port)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", 70000], "65535"),
        (["--shutdown-seconds", -1], "at least 0"),
        (["--api-key", ""], "API key"),
        (["--max-queue", 0], "queue must be at least 1"),
        (["--cors-origin", "site"], "CORS origin"),
        (["--top-p", 2], "top_p"),
        (["-m", "./other.gguf"], "missing.gguf"),
        ([], "missing.gguf"),
    ],
)
def test_a_wrong_flag_is_one_line(capsys, flags, cause):
    assert cause in failure(capsys, *flags)


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert failure(capsys).endswith("serve needs fastapi. Run: pip install 'llamacore[server]'")

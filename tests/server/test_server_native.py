"""llama-server's own routes."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest
from loopback import CHAT, HELLO, Peer, forced, serving, until
from tiny_model import TinyModel

from llamacore import Model, Sampler

PREFIX, SUFFIX, MIDDLE = 0, 1, 2
# What llama.vim and llama.vscode send with each request.
EDITOR = {
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 10**6,
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached", "no/such"],
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    tiny = TinyModel()
    tiny.keys |= {f"tokenizer.ggml.fim_{name}_token_id": i for i, name in enumerate(("pre", "suf", "mid"))}
    tiny.keys["general.sampling.top_k"] = 7
    with Model(tiny.write(tmp_path_factory.mktemp("coder") / "coder.gguf")) as model:
        yield model


@pytest.fixture(scope="module")
def server(coder):
    with serving(coder) as peer:
        yield peer


def streamed(peer, path, body):
    *parts, last = peer.ask(path, body | {"stream": True}).events
    assert [part["stop"] for part in parts] == [False] * len(parts)
    return parts, last


def test_a_completion_is_the_library_s(server, coder):
    expected = coder.generate("abc", seed=3, max_tokens=20, logprobs=2)
    body = {"prompt": "abc", "seed": 3, "n_predict": 20, "n_probs": 2, "return_tokens": True}
    whole, (parts, last) = server.ask("/completion", body).json, streamed(server, "/completion", body)
    assert (whole["content"], whole["tokens"]) == (expected.text, expected.tokens)
    assert [
        (each["id"], each["logprob"], {best["id"]: best["logprob"] for best in each["top_logprobs"]})
        for each in whole["completion_probabilities"]
    ] == [(token.id, token.logprob, token.alternatives) for token in expected.logprobs]
    assert "".join(part["content"] for part in [*parts, last]) == expected.text
    for name in ("tokens", "completion_probabilities"):
        assert [each for part in [*parts, last] for each in part.get(name, ())] == whole[name]
    for answer in (whole, last):
        counts = answer["tokens_evaluated"], answer["tokens_predicted"], answer["timings"]["predicted_n"]
        assert (answer["stop"], answer["stop_type"], counts) == (True, "limit", (3, 20, 20))
        assert {"seed": 3, "top_k": 7, "n_predict": 20}.items() <= answer["generation_settings"].items()


def test_how_a_completion_ends(server):
    def ending(**fields):
        answer = server.ask("/completion", {"prompt": "a"} | forced("abcd") | fields).json
        return answer["content"], answer["stop_type"], answer["stopping_word"], answer["truncated"]

    assert ending() == ("abcd", "eos", "", False)
    assert ending(stop=["x", "cd"]) == ("ab", "word", "cd", False)
    assert ending(prompt="a" * 510) == ("ab", "limit", "", True)
    assert ending(response_fields=[]) == ending()
    assert server.ask("/completion", {"prompt": "a", "n_predict": 1, "response_fields": ["none"]}).json == {}


def test_several_prompts_give_a_list(server, coder):
    answers = server.ask("/completion", {"prompt": ["a", [98]], "n": 2, "seed": 1, "n_predict": 5}).json
    expected = [
        (each, coder.generate(each, seed=seed, max_tokens=5).text) for each in "ab" for seed in (1, 2)
    ]
    assert [(answer["prompt"], answer["content"]) for answer in answers] == expected
    assert [answer["index"] for answer in answers] == [0, 1, 2, 3]


def test_an_editor_s_requests_warm_the_cache_and_fill_in(server, coder):
    files = {"input_extra": [{"filename": "a.py", "text": "x = 1\n" * 20, "time": [1, 2]}]}
    warming = server.ask("/infill", files | {"n_predict": 0, "samplers": [], "temperature": 0}).json
    assert (warming["content"], warming["tokens_predicted"]) == ("", 0)
    body = (
        files | EDITOR | {"input_prefix": "p", "prompt": "m", "input_suffix": "s", "seed": 1, "n_predict": 30}
    )
    prompt = [PREFIX, *b"a.py\n", *b"x = 1\n" * 20, *b"\n\npm", SUFFIX, *b"s", MIDDLE]
    options = {"top_k": 40, "top_p": 0.9, "min_p": 0, "temperature": 1, "seed": 1, "max_tokens": 30}
    assert server.ask("/infill", body).json == {
        "content": coder.generate(bytes(prompt[1:-3]).decode(), suffix="s", **options).text,
        "timings/prompt_n": len(prompt) - 128,
        "truncated": False,
        "tokens_cached": 128,
    }


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({"n_indent": 2}, "a\n  b\n\n\t\tc\n d\n  e", "a\n  b\n\n\t\tc\n"),
        ({"n_indent": 2}, "a\n  b\n ", "a\n  b\n "),
        ({"t_max_predict_ms": 1e-9}, "abc\nd\ne", "abc\n"),
    ],
)
def test_a_completion_may_end_at_a_line(server, fields, text, expected):
    body = {"input_prefix": "a"} | fields | forced(text)
    whole, (parts, last) = server.ask("/infill", body).json, streamed(server, "/infill", body)
    assert whole["content"] == "".join(part["content"] for part in parts) == expected
    assert whole["stop_type"] == last["stop_type"] == ("eos" if text == expected else "limit")


def test_props_give_the_settings_in_force(coder):
    with serving(
        coder, defaults={"sampler": Sampler(min_p=0.2), "temperature": 0.5, "max_tokens": 9}
    ) as peer:
        props = peer.ask("/props").json
        assert peer.ask("/props?model=any").json == props
        params = props["default_generation_settings"]["params"]
        expected = {"temperature": 0.5, "min_p": 0.2, "top_k": 7, "top_p": 0.95, "n_predict": 9, "seed": -1}
        assert expected.items() <= params.items()
        assert peer.ask("/completion", params | {"prompt": "a"}).status == 200
    assert (props["default_generation_settings"]["n_ctx"], props["eos_token"]) == (512, "<|im_end|>")
    assert props["chat_template"] == coder.tokenizer.template_source()
    assert str(coder.path.parent) not in str(props)


def test_the_applied_template_is_the_chat_route_s_prompt(tiny_file):
    template = "{{ mood }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    template += "{% if add_generation_prompt %}>"
    template += "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    with Model(tiny_file, chat_template=template) as model, serving(model) as peer:

        def prompt(**fields):
            return peer.ask("/apply-template", {"messages": HELLO} | fields).json["prompt"]

        assert (prompt(), prompt(add_generation_prompt=False)) == ("[Hello]>", "[Hello]")
        for fields in (
            {"chat_template_kwargs": {"mood": "ok", "enable_thinking": False}},
            {"messages": begun, "continue_final_message": True},
            {"tools": tools, "tool_choice": "none"},
            {"tools": tools},
        ):
            answer = peer.ask(CHAT, {"messages": HELLO, "max_tokens": 0} | fields).json
            assert len(prompt(**fields).encode()) == answer["usage"]["prompt_tokens"]


@contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        peer = Peer(free.getsockname()[1])

    def is_ready():
        assert process.poll() is None
        with suppress(ConnectionError):
            return peer.ask("/health").status == 200

    line = ["llama-server", "-m", path, "-t", "1", "--host", "127.0.0.1", "--port", str(peer.port)]
    with subprocess.Popen([*line, "--chat-template", "chatml"], stderr=subprocess.DEVNULL) as process:
        try:
            until(is_ready, seconds=60)
            yield peer
        finally:
            process.kill()


def assert_same_shape(ours, theirs):
    """Each of our fields is one of theirs, with the same type."""
    if isinstance(ours, dict):
        for name in ours.keys() - {"dry_sequence_breakers"}:  # their /props leaves it out
            assert_same_shape(ours[name], theirs[name])
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=False):
            assert_same_shape(*pair)
    else:
        assert type(ours) is type(theirs)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="it needs llama.cpp's server on PATH")
def test_the_answers_have_llama_server_s_shapes(family):
    path = family("qwen3").path
    body = {
        "prompt": "The sky",
        "n_probs": 2,
        "return_tokens": True,
        "stop": ["c"],
        "temperature": 0.5,
    } | forced("abcd")
    with Model(path, chat_template="chatml") as model, serving(model) as ours, llama_server(path) as theirs:
        assert_same_shape(ours.ask("/props").json, theirs.ask("/props").json)
        answers = [peer.ask("/completion", body).json for peer in (ours, theirs)]
        assert_same_shape(*answers)
        for name in ("content", "stop_type", "stopping_word", "tokens_evaluated", "truncated"):
            assert answers[0][name] == answers[1][name]
        (our_parts, our_last), (their_parts, their_last) = (
            streamed(peer, "/completion", body) for peer in (ours, theirs)
        )
        assert_same_shape(our_parts[0], their_parts[0])
        assert_same_shape(our_last, their_last)
        prompts = [peer.ask("/apply-template", {"messages": HELLO}).json for peer in (ours, theirs)]
        assert prompts[0] == prompts[1]

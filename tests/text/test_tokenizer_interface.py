"""Opening, refusing, sharing and importing a tokenizer."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import pytest
from vocabularies import bpe, spm, write_gguf

from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.text.tokenizer import Tokenizer
from llamacore.text.tokenizers.bpe import ByteLevelBpe


def test_load_opens_a_file_that_has_only_a_vocabulary(tmp_path):
    tokenizer = Tokenizer.load(write_gguf(tmp_path / "é.gguf", spm(suppress_tokens=(5, 7))))
    assert (len(tokenizer), tokenizer.bos, tokenizer.eos) == (260, 1, 2)
    assert (tokenizer.end_tokens, tokenizer.suppressed_tokens) == ({2}, {5, 7})
    assert tokenizer.encode("a") == [1, 259, 3 + ord("a")]
    assert "260 tokens" in repr(tokenizer)


def test_an_absent_token_is_none():
    tokenizer = Tokenizer(bpe(pre="llama-bpe", eos_token_id=2**32 - 1))
    assert (tokenizer.bos, tokenizer.eos, tokenizer.encode("a")) == (None, None, [ord("a")])


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({}, "no vocabulary"),
        (bpe(model="none"), "'none'"),
        (bpe(model="rwkv"), "'rwkv'"),
        (bpe(pre="novel"), "'novel'"),
    ],
)
def test_unsupported_vocabularies_are_named(metadata, named):
    with pytest.raises(UnsupportedModelError, match=named):
        Tokenizer(metadata)


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        (bpe(model=7), "model is of type int"),
        (bpe(tokens=None), "tokens is missing"),
        (bpe(tokens=(1, 2)), "tokens is not an array of str"),
        (bpe(token_type=(1, 1)), "token_type has 2 entries for 256"),
        (bpe(token_type=(9,) * 256), "unknown type 9"),
        (bpe(bos_token_id=256), "bos_token_id names token 256"),
        (bpe(bos_token_id="1"), "bos_token_id is of type str"),
        (bpe(add_eos_token=True), "no eos_token_id"),
        (bpe(suppress_tokens=(-2,)), "suppress_tokens names token -2"),
        ({key: value for key, value in bpe().items() if "merges" not in key}, "merges is missing"),
        (spm() | {"tokenizer.ggml.scores": (0.0,)}, "scores has 1 entries"),
        (bpe(model="llama", tokens=("<0xZZ>",), token_type=(6,)), "byte token '<0xZZ>'"),
        (spm() | {"tokenizer.chat_template": 3}, "chat_template is not a string"),
    ],
)
def test_inconsistent_vocabularies_are_refused(metadata, named):
    with pytest.raises(ModelFileError, match=named):
        Tokenizer(metadata)


def test_a_first_text_that_needs_a_bad_merge_is_refused():
    with pytest.raises(ModelFileError, match="merges holds 'xy z'"):
        Tokenizer(bpe(normal=["xyz"]) | {"tokenizer.ggml.merges": ("xy z",)}).encode("xyz")


@pytest.mark.parametrize("merge", ["a b", "xyz", "xy z", "xyz xyz", ""])
def test_a_merge_of_tokens_that_do_not_exist_is_refused(merge, capfd):
    with pytest.raises(ModelFileError, match=f"merges holds '{merge}'"):
        Tokenizer(bpe(normal=["xyz"]) | {"tokenizer.ggml.merges": (merge,)}).prepare()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: Tokenizer("model.gguf"), TypeError, "Tokenizer.load"),
        (lambda t: t.encode(b"a"), TypeError, "must be a str"),
        (lambda t: t.encode("a\ud83d"), ValueError, "lone surrogate"),
        (lambda t: t.decode([256]), ValueError, "256 is outside the vocabulary, 0 to 255"),
        (lambda t: t.decode([1, -1]), ValueError, "-1 is outside"),
        (lambda t: t.decode([1.0]), TypeError, "not float"),
        (lambda t: t.decode(1), TypeError, "sequence of integers"),
        (lambda t: t.decode("a"), TypeError, "sequence of integers"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(Tokenizer(bpe()))


@pytest.fixture
def builds(monkeypatch):
    """The texts that each encoder was built for, or None for a whole one."""
    seen, build = [], ByteLevelBpe.build
    monkeypatch.setattr(
        ByteLevelBpe, "build", lambda self, texts=None: seen.append(texts) or build(self, texts)
    )
    return seen


def test_threads_share_one_build(builds):
    tokenizer, start = Tokenizer(bpe(["a b"])), threading.Barrier(4)
    counts = range(10_000, 10_004)

    def encode(count):
        start.wait()
        return tokenizer.encode("ab" * count)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, counts)) == [[256] * count for count in counts]
    assert builds == [None]


def test_the_whole_encoder_waits_until_many_texts_have_come(builds):
    tokenizer = Tokenizer(bpe(["a b"]))
    assert [tokenizer.encode("ab") for _ in range(200)] == [[256]] * 200
    *first, last = builds
    assert first == [["ab"]] * len(first)
    assert (len(first) > 10, last) == (True, None)


def test_nothing_is_built_after_prepare(builds):
    tokenizer = Tokenizer(bpe(["a b"]))
    tokenizer.prepare()
    assert (tokenizer.encode("ab"), builds) == ([256], [None])


def test_pickling_keeps_the_vocabulary_and_the_template():
    tokenizer = Tokenizer(MappingProxyType(bpe(["a b"])), chat_template="{{ messages[0].content }}b")
    tokenizer.prepare()
    assert pickle.loads(pickle.dumps(tokenizer)).encode_chat([{"role": "user", "content": "a"}]) == [256]


def run(program):
    prelude = (
        "import os, sys, threading\n"
        "from llamacore.text.tokenizer import Tokenizer\n"
        "keys = {'model': 'gpt2', 'tokens': ('a', 'b', 'ab'), 'merges': ('a b',)}\n"
        "tokenizer = Tokenizer({'tokenizer.ggml.' + key: value for key, value in keys.items()})\n"
    )
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    return done.stdout + done.stderr


def test_the_heavy_libraries_wait_for_the_first_use():
    program = "print(tokenizer.decode([2]), {'tokenizers', 'sentencepiece', 'jinja2'} & set(sys.modules))"
    assert run(program) == "ab set()\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "before", ["threading.Thread(target=tokenizer.prepare).start()", "tokenizer.encode('ab1' * 50_000)"]
)
def test_a_forked_child_encodes_quietly(before):
    program = (
        f"{before}\n"
        "if not os.fork():\n"
        "    import signal; signal.alarm(20)\n"
        "    os._exit(tokenizer.encode('ab1' * 50_000) != [2] * 50_000)\n"
        "print(os.wait()[1])"
    )
    assert run(program) == "0\n"

"""A long text is encoded in windows, with the ids of the whole, and one that cannot fit is refused early."""

import random
import sys

import pytest
from scripts import script
from test_unigram import trained
from vocabularies import bpe, gemma4, real, spm, wordpiece, write_gguf

from llamacore import ContextOverflowError, Tokenizer
from llamacore.text.tokenizers.encoder import Encoder

MERGES = ["a a", "aa aa", "aaaa aaaa", "a b", "b a", "1 2", "12 3", "1 1", "11 1"]
SPACES = ["Ġ Ġ", "ĠĠ ĠĠ", "Ċ Ġ", "Ċ Ċ", "Ġ a"]
PIECES = {"a": -9.0, "b": -9.0, "aa": -1.0, "aaaa": -2.0, "ab": -3.0, "▁a": -4.0, "▁▁": -5.0, "b▁a": -0.5}
NO_NUL = {"tokenizer.ggml.token_type": (5,) + (1,) * 269}  # a byte without a token is dropped
KINDS = {
    "bpe": lambda: bpe(MERGES + SPACES, control=["<c>"], user=["<u>"], pre="llama-bpe"),
    "composing": lambda: bpe(MERGES + SPACES, pre="qwen2") | NO_NUL,
    "spm": lambda: spm(PIECES, control=["<c>"], user=["<u>"]),
    "gemma4": lambda: gemma4([*MERGES, "▁ ▁", "b ▁", "\n \n"]),
    "wordpiece": lambda: wordpiece("▁a", "▁b", "a", "b", "aaaa", "▁123", "▁中"),
    "unigram": lambda: trained()[1],
}
UNITS = ["a", "ab", " ", "\n", "\0", "1", "123", "the ", "a b\n", "中国", "🦙", "e\u0301", "<c>", "<u> ", ","]


def mixture(seed):
    """Runs of every length, from one character to more than a window."""
    rng = random.Random(seed)
    return "".join(rng.choice(UNITS) * int(9000 ** rng.random() ** 2) for _ in range(40))


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(params=KINDS)
def tokenizer(request):
    return Tokenizer(KINDS[request.param]())


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that was given to a library."""
    lengths, split = [], Encoder._split
    monkeypatch.setattr(Encoder, "_split", lambda t, text, c: lengths.append(len(text)) or split(t, text, c))
    return lengths


def assert_windows_change_nothing(tokenizer, texts, monkeypatch):
    monkeypatch.setattr(tokenizer._scheme, "window", 8192)
    windowed = [tokenizer.encode(text) for text in texts]
    monkeypatch.setattr(tokenizer._scheme, "window", 1 << 30)
    assert [tokenizer.encode(text) == ids for text, ids in zip(texts, windowed, strict=True)] == [True] * len(
        texts
    )


def test_windows_give_the_ids_of_the_whole_text(tokenizer, monkeypatch):
    runs = [f"ab{unit * 30_001}ab a" for unit in "a \0🦙"]
    assert_windows_change_nothing(tokenizer, [*runs, *map(mixture, range(4))], monkeypatch)


@pytest.mark.parametrize("name", ["llama-spm", "falcon", "bert-bge"])
def test_windows_give_the_ids_of_the_whole_text_in_published_vocabularies(name, monkeypatch):
    assert_windows_change_nothing(real(name), [mixture(4), mixture(5)], monkeypatch)


@pytest.mark.parametrize("unit", ["a", " ", "\0", "🦙", "e\u0301", "<c>", "the ab"])
def test_a_text_that_just_fits_is_never_refused(tokenizer, unit):
    text = unit * (70_000 // len(unit)) + " a"
    for encode, given in ((tokenizer.encode, text), (tokenizer.encode_chat, said(text))):
        ids = encode(given)
        assert encode(given, limit=len(ids)) == ids
        with pytest.raises(ContextOverflowError, match=f"more than {len(ids) - 1} tokens"):
            encode(given, limit=len(ids) - 1)


def test_what_a_template_or_a_special_token_drops_does_not_count():
    trimming = Tokenizer(bpe(), chat_template="{{ messages[0].content | trim }}")
    assert trimming.encode_chat(said("a" + " " * 200_000), limit=1) == [ord("a")]
    swallowing = Tokenizer(bpe(control=["<c>"], rstrip_tokens=(256,)))
    assert swallowing.encode(("<c>" + " " * 1000) * 200, limit=200) == [256] * 200


@pytest.mark.parametrize("unit", ["12:00 the rain, a b\n", "中国", "<c>,"])
def test_little_of_a_huge_text_is_encoded_to_refuse_or_cut_it(tokenizer, encoded, unit):
    text = unit * (2_000_000 // len(unit))
    for encode, given in ((tokenizer.encode, text), (tokenizer.encode_chat, said(text))):
        with pytest.raises(ContextOverflowError, match="more than 4096 tokens"):
            encode(given, limit=4096)
    short = text[:5000]
    assert tokenizer.encode_documents([text], limit=64) == tokenizer.encode_documents([short], limit=64)
    assert tokenizer.encode_pair("a", text, limit=64) == tokenizer.encode_pair("a", short, limit=64)
    assert sum(encoded) < 16 * tokenizer._scheme.window


@pytest.mark.parametrize("unit", ["a", " ", "\0"])
def test_a_huge_run_of_one_character_is_cut_early(tokenizer, encoded, unit):
    assert len(tokenizer.encode_documents([unit * 4_000_000 + " a" * 99], limit=64)[0]) == 64
    assert sum(encoded) < 1_000_000


@pytest.mark.parametrize("kind", ["bpe", "composing", "spm", "gemma4"])
def test_the_bound_alone_refuses_a_huge_text_for_a_long_context(kind, encoded):
    with pytest.raises(ContextOverflowError):
        Tokenizer(KINDS[kind]()).encode_chat(said("a" * 10_000_000), limit=1 << 20)
    assert not encoded


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_megabytes_are_encoded_in_little_memory(tmp_path):
    program = """
        import resource
        tokenizer = llamacore.Tokenizer.load(path)
        tokenizer.prepare()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
        print(len(tokenizer.encode("ab12 " * 200_000)), len(tokenizer.encode("a" * 1_600_000)))
    """
    assert script(program, write_gguf(tmp_path / "v.gguf", KINDS["bpe"]())) == "600000 200000\n"

"""SentencePiece and BPE, against real vocabularies and against the algorithms written out plainly."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import bpe, outside, prefixed, real, spell, spm

from llamacore import _core
from llamacore.text.tokenizer import Tokenizer

REAL = ["llama-spm", "gpt-2", "falcon", "mpt"]
# SentencePiece spells a space as U+2581, so that one character cannot come back.
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(" \n\tab1."))


def prepared(metadata):
    tokenizer = Tokenizer(metadata)
    tokenizer.prepare()
    return tokenizer


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("make", [Tokenizer, prepared])
def test_real_vocabularies_give_their_expected_ids(name, make):
    texts = outside(f"vocab/ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = outside(f"vocab/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    metadata = _core.Gguf(bytes(outside(f"vocab/ggml-vocab-{name}.gguf"))).metadata
    tokenizer = make(metadata)
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text, add_special=False, parse_special=False) == ids
        assert tokenizer.decode(ids) == text


def test_llama_2_prompt_with_and_without_the_prefix_space():
    text = "Building a website can be done in 10 simple steps:"
    rest = [263, 4700, 508, 367, 2309, 297, 29871, 29896, 29900, 2560, 6576, 29901]
    metadata = _core.Gguf(bytes(outside("vocab/ggml-vocab-llama-spm.gguf"))).metadata
    assert real("llama-spm").encode(text) == [1, 17166, *rest]  # "▁Building", as llama-tokenize gives
    unprefixed = Tokenizer(metadata | {"tokenizer.ggml.add_space_prefix": False})
    assert unprefixed.encode(text) == [1, 8893, 292, *rest]  # "Build", "ing"


@pytest.mark.parametrize("name", REAL)
def test_real_vocabularies_round_trip_wikitext(name):
    text = outside("wiki.test.raw").read_text(encoding="utf-8")[:20_000]
    assert real(name).decode(real(name).encode(text, parse_special=False)) == text


SMALL = {
    "spm": Tokenizer(spm({"a": -2.0, "b": -2.0, "▁a": -3.0, "ab": -4.0, "▁▁": -5.0})),
    "spm without prefix": Tokenizer(spm({"a": -2.0, "▁a": -3.0}, add_space_prefix=False)),
    "bpe": Tokenizer(bpe(["Ġ a", "a b", "Ġ Ġ"])),
}


@pytest.mark.parametrize("name", SMALL)
@given(text=TEXTS)
def test_decode_undoes_encode(name, text):
    assert SMALL[name].decode(SMALL[name].encode(text, parse_special=False)) == text


def merge_greedily(symbols, priority):
    """Join the best pair of neighbours, the leftmost of equals, until no pair has a priority."""
    while pairs := [(priority[pair], i) for i, pair in enumerate(pairwise(symbols)) if pair in priority]:
        i = min(pairs)[1]
        symbols = [*symbols[:i], symbols[i] + symbols[i + 1], *symbols[i + 2 :]]
    return symbols


@given(
    scores=st.dictionaries(st.text("ab▁", min_size=2, max_size=4), st.sampled_from([-1.0, -2.0, -3.0])),
    text=st.text("ab ", min_size=1, max_size=20),
)
def test_sentencepiece_merges_by_score(scores, text):
    metadata = spm({"a": 0.0, "b": 0.0} | scores)
    priority = {(t[:cut], t[cut:]): -score for t, score in scores.items() for cut in range(1, len(t))}
    expected = merge_greedily(list("▁" + text.replace(" ", "▁")), priority)
    assert spell(metadata, Tokenizer(metadata).encode(text, add_special=False)) == expected


@given(data=st.data(), text=st.text("abc", min_size=1, max_size=20))
def test_bpe_merges_by_rank(data, text):
    tokens, ranks = ["a", "b", "c"], {}
    for rank in range(data.draw(st.integers(0, 8))):
        pair = data.draw(st.tuples(st.sampled_from(tokens), st.sampled_from(tokens)))
        if "".join(pair) not in tokens:
            tokens.append("".join(pair))
            ranks[pair] = rank
    metadata = bpe([" ".join(pair) for pair in ranks])
    assert spell(metadata, Tokenizer(metadata).encode(text)) == merge_greedily(list(text), ranks)


@given(
    merges=st.lists(st.tuples(*[st.text("abĠ", min_size=1, max_size=2)] * 2), max_size=20),
    normal=st.lists(st.text("abxĠ ", min_size=2, max_size=3)),
    pre=st.sampled_from(["gpt-2", "llama-bpe"]),
    text=st.text("abx !", max_size=20),
)
def test_a_first_text_gets_the_ids_of_the_whole_bpe_encoder(merges, normal, pre, text):
    """Merges come in any order and may repeat. The byte `x` has no token, and `!` is a special one."""
    tokens = tuple(dict.fromkeys(["!", *"abĠ", *sum(merges, ()), *map("".join, merges), *normal]))
    types = (3,) + (1,) * (len(tokens) - 1)
    metadata = bpe(list(map(" ".join, merges)), tokens=tokens, token_type=types, pre=pre)
    assert Tokenizer(metadata).encode(text) == prepared(metadata).encode(text)


@given(
    scores=st.dictionaries(st.text("ab▁é\0", min_size=1, max_size=4), st.sampled_from([-1.0, -2.0])),
    prefix=st.booleans(),
    text=st.text("ab ▁é\0!", max_size=20),
)
def test_a_first_text_gets_the_ids_of_the_whole_sentencepiece_encoder(scores, prefix, text):
    metadata = spm(scores, control=["!"], add_space_prefix=prefix)
    assert Tokenizer(metadata).encode(text) == prepared(metadata).encode(text)


@pytest.mark.parametrize(
    ("pre", "expected"), [("llama3", ["abc"]), ("tekken", ["abc"]), ("qwen2", ["ab", "c"])]
)
def test_a_word_that_is_a_token_skips_the_merges_where_the_model_does(pre, expected):
    metadata = bpe(["a b"], normal=["abc"], pre=pre)
    assert spell(metadata, Tokenizer(metadata).encode("abc")) == expected


@pytest.mark.parametrize("make", [Tokenizer, prepared])
def test_sentencepiece_takes_untidy_vocabularies(make, capfd):
    long = {"x" * 2**power: -1.0 for power in range(9)}
    metadata = spm({"": 0.0, "\0": 0.0, "a\0": 0.0, "\udcff": 0.0, "<unk>": 0.0, "q": 0.0, "Q": 0.0} | long)
    tokens = metadata["tokenizer.ggml.tokens"]
    metadata["tokenizer.ggml.tokens"] = tuple("q" if text == "Q" else text for text in tokens)
    tokenizer = make(metadata)
    assert spell(metadata, tokenizer.encode("q\0" + "x" * 256)) == ["<s>", "▁", "q", "\0", "x" * 256]
    assert tokenizer.piece(tokens.index("\udcff")) == b"\xff"
    assert capfd.readouterr() == ("", "")


def test_sentencepiece_without_byte_tokens_gives_unknown():
    metadata = prefixed(model="llama", tokens=("<unk>", "<s>", "</s>", "▁", "a"), token_type=(2, 3, 3, 1, 1))
    assert Tokenizer(metadata).encode("az") == [1, 3, 4, 0]


@pytest.mark.parametrize("make", [Tokenizer, prepared])
def test_a_token_with_raw_spaces_is_never_made(make):
    metadata = bpe(["Ġ Ġ"], normal=["  "])
    assert spell(metadata, make(metadata).encode("  ")) == ["ĠĠ"]


@pytest.mark.parametrize("make", [Tokenizer, prepared])
def test_bpe_takes_untidy_vocabularies(make, capfd):
    metadata = bpe(["a b"], normal=["", "ab", "\udcff", "two words"])
    tokenizer = make(metadata)
    assert spell(metadata, tokenizer.encode("abc")) == ["ab", "c"]
    assert [tokenizer.piece(token) for token in range(257, 261)] == [b"", b"ab", b"\xff", b"two words"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("make", [Tokenizer, prepared])
def test_bpe_drops_a_byte_that_has_no_token(make):
    tokenizer = make(prefixed(model="gpt2", tokens=("a", "b", "ab"), merges=("a b",)))
    assert (tokenizer.encode("bxa"), tokenizer.encode("axb"), tokenizer.encode("x")) == ([1, 0], [2], [])


@pytest.mark.parametrize("make", [Tokenizer, prepared])
def test_merges_cannot_make_a_control_token(make):
    metadata = bpe(["[ EOS]", "E O", "EO S", "EOS ]"], pre="bloom", eos_token_id=256)
    tokenizer = make(metadata)
    assert spell(metadata, tokenizer.encode("[EOS]")) == ["[EOS]"]
    assert spell(metadata, tokenizer.encode("[EOS]", parse_special=False)) == ["[", "EOS]"]


def test_decode_drops_only_the_prefix_space():
    tokenizer = Tokenizer(spm({"a": 0.0, "▁a": 0.0}, user=["  "]))
    assert tokenizer.decode(tokenizer.encode(" a")) == " a"
    assert tokenizer.decode(tokenizer.encode("  ")) == "  "
    assert tokenizer.decode(tokenizer.encode("a"), special=True) == "<s> a"


def test_decode_takes_any_integers_and_gives_valid_unicode():
    assert SMALL["bpe"].decode(np.array([104, 105, 0xF0, 0x9F], np.int32)) == "hi\ufffd"
    assert SMALL["bpe"].decode(iter([])) == ""

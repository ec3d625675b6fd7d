"""Gemma 4's BPE on characters, against llama.cpp and by its rules."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import gemma4, spell, write_gguf

from llamacore.errors import ModelFileError
from llamacore.text.tokenizer import Tokenizer

MERGES = ["▁ a", "a b", "▁ ▁", "b ▁a", "é é", "\n \n", "a \n", "▁a b"]
SMALL = Tokenizer(gemma4(MERGES, normal=["\n\n\n"]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ab ab", ["ab", "▁ab"]),
        ("b a", ["b▁a"]),
        ("a\n", ["a", "\n"]),
        ("\n\n\n", ["\n\n\n"]),
        ("\n\n\n\n\n", ["\n\n", "\n\n", "\n"]),
        ("éü", ["é", "<0xC3>", "<0xBC>"]),
        ("bbb", ["b", "b", "b"]),
    ],
)
def test_lines_merge_and_runs_of_newlines_stay_whole(text, expected):
    metadata = gemma4(MERGES, normal=["\n\n\n", "bbb"], add_bos_token=False)
    assert spell(metadata, Tokenizer(metadata).encode(text)) == ["<bos>", *expected]


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(" \nabé")))
def test_decode_undoes_encode(text):
    assert SMALL.decode(SMALL.encode(text, parse_special=False)) == text


@given(
    merges=st.lists(st.tuples(*[st.text("ab▁\n", min_size=1, max_size=2)] * 2).map(" ".join), max_size=20),
    normal=st.lists(st.sampled_from(["", "a b", "\udcff", "\n\n", "x"])),
    text=st.text("abx \n▁", max_size=20),
)
def test_a_first_text_gets_the_ids_of_the_whole_encoder(merges, normal, text):
    whole = Tokenizer(gemma4(merges, normal=normal))
    whole.prepare()
    assert Tokenizer(gemma4(merges, normal=normal)).encode(text) == whole.encode(text)


def test_the_ids_are_those_of_llama_cpp(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = write_gguf(tmp_path / "vocabulary.gguf", gemma4(MERGES, normal=["\n\n\n"]))
    peer, draw = llama_cpp.Llama(str(path), vocab_only=True, verbose=False), random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices([*"aabb  \n\né🦙", "<eos>"], k=12))
        assert SMALL.encode(text) == peer.tokenize(text.encode(), special=True)


def test_a_vocabulary_without_all_the_bytes_is_refused():
    with pytest.raises(ModelFileError, match="lacks the byte token '<0x01>'"):
        Tokenizer(gemma4(tokens=("<eos>", "<bos>", "<0x00>"), token_type=(3, 3, 6)))

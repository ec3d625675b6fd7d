"""WordPiece, against BERT's vocabulary and against the algorithm written out plainly."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import outside, real, spell, wordpiece

from llamacore.errors import ModelFileError
from llamacore.text.replies.detokenizer import Detokenizer
from llamacore.text.tokenizer import Tokenizer


def cut(metadata, text):
    return spell(metadata, Tokenizer(metadata).encode(text, add_special=False))


def test_bert_gives_its_expected_ids():
    texts = outside("vocab/ggml-vocab-bert-bge.gguf.inp").read_bytes().decode()
    lines = outside("vocab/ggml-vocab-bert-bge.gguf.out").read_text().splitlines()
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True):
        assert real("bert-bge").encode(text, parse_special=False) == [101, *map(int, line.split()), 102]


@given(
    pieces=st.lists(st.from_regex("▁?[ab]{1,3}", fullmatch=True), unique=True),
    text=st.text("ab ", max_size=16),
)
def test_each_word_takes_its_longest_tokens_or_is_unknown(pieces, text):
    expected = []
    for word in text.split():
        rest, found = "▁" + word, []
        while piece := max(filter(rest.startswith, pieces), key=len, default=""):
            rest, found = rest[len(piece) :], [*found, piece]
        expected += ["[UNK]"] if rest else found
    assert cut(wordpiece(*pieces), text) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "▁e"),
        ({"normalizer.lowercase": False}, "▁É"),
        ({"normalizer.strip_accents": False}, "▁é"),
        ({"normalizer.lowercase": False, "normalizer.strip_accents": True}, "▁E"),
    ],
)
def test_case_and_accents_go_as_the_file_says(keys, expected):
    assert cut(wordpiece("▁e", "▁E", "▁é", "▁É", **keys), "É") == [expected]


def test_awkward_text():
    metadata = wordpiece("▁a", "a", "▁中", "▁$", "▁#", "▁##a", "▁", "▁▁", "", "\udcff")
    assert cut(metadata, "a中中$a\0\u200ba\u3000##a") == [
        "▁a",
        "▁中",
        "▁中",
        "▁$",
        "▁a",
        "a",
        "▁#",
        "▁#",
        "▁a",
    ]
    assert cut(metadata, "▁ a▁") == ["▁▁", "▁a", "▁"]
    assert cut(metadata, "a" * 100 + " " + "a" * 101) == ["▁a", *"a" * 99, "[UNK]"]


def test_an_added_word_with_the_mark_of_a_word_is_found():
    metadata = wordpiece("▁a", "▁covid", token_type=(3, 3, 3, 1, 4))
    assert cut(metadata, "a COVID") == ["▁a", "▁covid"]


def test_a_text_is_framed_whatever_the_flags_say():
    tokenizer = Tokenizer(wordpiece("▁a", add_bos_token=False, add_eos_token=False, add_sep_token=True))
    assert (tokenizer.bos, tokenizer.eos, tokenizer.sep) == (1, 2, 2)
    assert (tokenizer.encode(""), tokenizer.encode("a[SEP]a")) == ([1, 2], [1, 3, 2, 3, 2])
    assert tokenizer.encode_pair("a a", "a") == ([1, 3, 3, 2, 3, 2], 4)
    assert tokenizer.encode_pair("[SEP]", "[CLS]") == ([1, 0, 0, 0, 2, 0, 0, 0, 2], 5)


def test_decoding_and_streaming_put_spaces_between_words():
    tokenizer = Tokenizer(wordpiece("▁a", "b", "▁,"))
    ids = tokenizer.encode("Ab,  a")
    stream = Detokenizer(tokenizer, strip_prefix_space=True)
    assert tokenizer.decode(ids) == "".join(map(stream.push, ids)) == "ab , a"


@pytest.mark.parametrize("key", ["unknown_token_id", "bos_token_id", "seperator_token_id"])
def test_a_vocabulary_without_its_special_tokens_is_refused(key):
    with pytest.raises(ModelFileError, match=f"{key} is missing"):
        Tokenizer(wordpiece("▁a", **{key: None}))

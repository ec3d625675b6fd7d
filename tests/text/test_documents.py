"""Texts and pairs as an embedding model or a reranker takes them."""

import pytest
from vocabularies import bpe, spm, wordpiece

from llamacore.text.tokenizer import Tokenizer

BERT = Tokenizer(wordpiece("▁a", "▁b"))
A, B = 3, 4


def test_documents_are_framed_and_keep_control_spellings_as_text():
    assert BERT.encode_documents(["a b", "", "[SEP]"]) == [[1, A, B, 2], [1, 2], [1, 0, 0, 0, 2]]
    assert BERT.encode_documents(iter([])) == []


@pytest.mark.parametrize("metadata", [spm({"a": 0.0, "▁a": 0.0}, user=["<u>"]), bpe(["Ġ a"], user=["<u>"])])
def test_a_list_equals_single_calls(metadata):
    texts = ["a a", "", "<s>a<u> a</s>", "é"]
    singles = [Tokenizer(metadata).encode(text, parse_special=False) for text in texts]
    assert Tokenizer(metadata).encode_documents(texts) == singles


def test_a_limit_cuts_the_text_and_keeps_the_frame():
    assert BERT.encode_documents(["a b a", "b"], limit=4) == [[1, A, B, 2], [1, B, 2]]
    assert BERT.encode_documents(["a"], limit=2) == [[1, 2]]
    assert Tokenizer(bpe()).encode_documents(["abc"], limit=2) == [list(b"ab")]


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [((1, 9), (1, 4)), ((9, 1), (4, 1)), ((9, 8), (3, 2)), ((9, 9), (2, 3)), ((4, 1), (4, 1))],
)
def test_a_limit_cuts_the_longer_of_a_pair_first(lengths, kept):
    ids, start = BERT.encode_pair("a " * lengths[0], "b " * lengths[1], limit=8)
    assert (ids[:start], ids[start:]) == ([1, *[A] * kept[0], 2], [*[B] * kept[1], 2])


def test_roberta_doubles_its_eos_inside_a_pair():
    ids = {"bos_token_id": 256, "eos_token_id": 257, "seperator_token_id": 257}
    tokenizer = Tokenizer(bpe(control=["<s>", "</s>"], add_bos_token=True, add_eos_token=True, **ids))
    assert tokenizer.encode_pair("aa", "bb", limit=6) == ([256, 97, 257, 257, 98, 257], 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: BERT.encode_documents("a"), TypeError, "list of them"),
        (lambda: BERT.encode_documents(["a", None]), TypeError, "not NoneType"),
        (lambda: BERT.encode_documents(["a"], limit=1), ValueError, "alone take 2"),
        (lambda: BERT.encode_pair("a", "b", limit=2), ValueError, "alone take 3"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()

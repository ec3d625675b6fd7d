"""Unigram, against the sentencepiece library's own models and against trying every cut."""

import io
from functools import cache

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2
from vocabularies import spell, unigram

from llamacore.errors import ModelFileError
from llamacore.text.tokenizer import Tokenizer

CORPUS = ["the other theory is that there are 12 rather thin threads", "a fine café in 中国 and 한국"]


@cache
def trained(**options):
    """A model's processor, and its keys in the order of T5's special tokens."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 5),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} | options,
    )
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())
    keys = unigram(
        {piece.piece: piece.score for piece in proto.pieces[3:]},
        precompiled_charsmap=tuple(proto.normalizer_spec.precompiled_charsmap),
        add_space_prefix=proto.normalizer_spec.add_dummy_prefix,
        remove_extra_whitespaces=proto.normalizer_spec.remove_extra_whitespaces,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), keys, Tokenizer(keys)


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False}, {"remove_extra_whitespaces": False}])
@given(text=st.text("the rai\n\0ﬁＡ①é\u0301\u3000\u200b中▁🦙", max_size=20))
def test_a_trained_model_gives_the_ids_of_sentencepiece(options, text):
    processor, _, tokenizer = trained(**options)
    assert tokenizer.encode(text) == processor.encode(text, add_eos=True)


def cuts(text):
    if not text:
        return [[]]
    return [[text[:end], *rest] for end in range(1, len(text) + 1) for rest in cuts(text[end:])]


@given(
    scores=st.dictionaries(st.text("ab", min_size=2, max_size=3), st.integers(-9, -1).map(float)),
    text=st.text("ab", max_size=8),
)
def test_the_cut_has_the_highest_sum_of_scores(scores, text):
    scores |= {"a": -3.0, "b": -2.0}
    best = max(sum(map(scores.get, cut)) for cut in cuts(text) if set(cut) <= scores.keys())
    found = spell(unigram(scores), Tokenizer(unigram(scores)).encode(text, add_special=False))
    assert ("".join(found), sum(map(scores.get, found))) == (text, best)


def test_unknown_characters_share_one_token_and_a_quoted_control_stays_text():
    metadata = unigram({"a": -1.0, "<": -1.0, ">": -1.0})
    [ids] = Tokenizer(metadata).encode_documents(["axy</s>"])
    assert spell(metadata, ids) == ["a", "<unk>", "<", "<unk>", ">", "</s>"]


def test_decoding_gives_the_normalized_text():
    tokenizer = trained()[2]
    assert tokenizer.decode(tokenizer.encode(" a  ﬁne cafe\u0301")) == "a fine café"


def test_the_map_may_be_stored_as_signed_bytes():
    _, keys, tokenizer = trained()
    key = "tokenizer.ggml.precompiled_charsmap"
    signed = Tokenizer(keys | {key: tuple((value ^ 128) - 128 for value in keys[key])})
    assert signed.encode("ﬁne") == tokenizer.encode("fine")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, end: data[:3],
        lambda data, end: data[: end // 2],
        lambda data, end: (*data[: end + 10], 0),
        lambda data, end: (*data[:-1], 65),
        lambda data, end: (*data[:4], 0, 0, 0, 127, *data[8:]),
        lambda data, end: (*data[:4], 0, 0, 0, 255, *data[8:]),
    ],
)
def test_a_damaged_map_is_refused(damage):
    keys, key = trained()[1], "tokenizer.ggml.precompiled_charsmap"
    end_of_trie = 4 + int.from_bytes(bytes(keys[key][:4]), "little")
    with pytest.raises(ModelFileError, match="precompiled_charsmap"):
        Tokenizer(keys | {key: damage(keys[key], end_of_trie)})


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        (unigram({"a": float("nan")}), "scores"),
        (unigram({"a": -1.0}, unknown_token_id=-1), "unknown_token_id"),
        (unigram({}), "tokens"),
    ],
)
def test_inconsistent_vocabularies_are_refused(metadata, named, capfd):
    with pytest.raises(ModelFileError, match=named):
        Tokenizer(metadata).prepare()
    assert capfd.readouterr() == ("", "")

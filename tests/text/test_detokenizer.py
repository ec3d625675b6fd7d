"""Streamed pieces are whole characters, join to the whole text, and show no part of a stop string."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import bpe, real, spm

from llamacore.text.replies.detokenizer import Detokenizer
from llamacore.text.tokenizer import Tokenizer

BYTES = Tokenizer(bpe(["a b", "ab c", "b a"], control=["<c>"]))
SPM = Tokenizer(spm({"a": 0.0, "▁a": 0.0}))


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.finish()]


def test_characters_come_whole():
    streamed = pieces(Detokenizer(BYTES), BYTES.encode("🦙鱻é"))
    assert streamed == ["", "", "", "🦙", "", "", "鱻", "", "é", ""]


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_a_reply_may_end_inside_a_character(name):
    tokenizer = real(name)
    ids = tokenizer.encode("🦙鱻é")
    texts = [
        "".join(pieces(Detokenizer(tokenizer, strip_prefix_space=True), ids[:n])) for n in range(len(ids) + 1)
    ]
    assert texts == [tokenizer.decode(ids[:n]) for n in range(len(ids) + 1)]
    assert "🦙\ufffd" in texts
    assert texts[-1] == "🦙鱻é"


@pytest.mark.parametrize("tokenizer", [BYTES, SPM], ids=["bpe", "spm"])
@given(data=st.data())
def test_any_tokens_join_to_the_decoded_text(tokenizer, data):
    likely = st.sampled_from([*tokenizer.encode("a 🦙é a"), len(tokenizer) - 1])
    ids = data.draw(st.lists(likely | st.integers(0, len(tokenizer) - 1)))
    assert "".join(pieces(Detokenizer(tokenizer, strip_prefix_space=True), ids)) == tokenizer.decode(ids)


@given(
    stops=st.lists(st.text("abcé", min_size=1, max_size=4), min_size=1, max_size=3),
    words=st.lists(st.sampled_from(["a", "b", "c", "é", "ab", "abc", "ba"])),
)
def test_exactly_the_text_that_cannot_be_a_stop_is_released(stops, words):
    stream, text, released = Detokenizer(BYTES, stops), "", ""
    for word in words:
        text += word
        released += "".join(map(stream.push, BYTES.encode(word)))
        if matches := [text.index(stop) for stop in stops if stop in text]:
            assert stream.stops.found
            assert released == text[: min(matches)]
            assert stream.push(ord("x")) + stream.finish() == ""
            return
        doubtful = min(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in stops))
        assert stream.stops.found is None
        assert released == text[:doubtful]
    assert released + stream.finish() == text


def test_a_stop_string_may_begin_after_a_false_start():
    assert pieces(Detokenizer(BYTES, ["xy"]), b"yxxy") == ["y", "", "x", "", ""]


def test_held_text_comes_before_a_cut_character():
    assert pieces(Detokenizer(BYTES, ["xy"]), b"x\xf0") == ["", "", "x\ufffd"]


def test_the_prefix_space_is_dropped_once_and_only_where_one_is_added():
    ids = SPM.encode(" a a")
    assert "".join(pieces(Detokenizer(SPM, strip_prefix_space=True), ids)) == " a a"
    assert "".join(pieces(Detokenizer(SPM), ids)) == "  a a"
    assert "".join(pieces(Detokenizer(BYTES, strip_prefix_space=True), b" a")) == " a"


def test_bad_stop_strings():
    with pytest.raises(ValueError, match="empty"):
        Detokenizer(BYTES, [""])
    with pytest.raises(TypeError, match="not int"):
        Detokenizer(BYTES, [2])

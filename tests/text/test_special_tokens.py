"""Which tokens are special, when their spellings are parsed, and which of them end generation."""

import pytest
from gguf import TokenType
from vocabularies import bpe, spell, spm

from llamacore.text.tokenizer import Tokenizer


def cut(metadata, text, **options):
    return spell(metadata, Tokenizer(metadata).encode(text, **options))


def ends(metadata):
    return set(spell(metadata, Tokenizer(metadata).end_tokens))


def test_control_tokens_are_parsed_on_request_and_user_defined_ones_always():
    metadata = bpe(control=["<c>"], user=["<u é>"])
    assert cut(metadata, "a<c><u é>b") == ["a", "<c>", "<u é>", "b"]
    assert cut(metadata, "a<c><u é>b", parse_special=False) == ["a", "<", "c", ">", "<u é>", "b"]


def test_the_longest_spelling_wins():
    metadata = bpe(control=["<a", "<a>>", ""], user=["<a>", "\n", "\n\n"])
    assert cut(metadata, "<a>><a><a\n\n\n") == ["<a>>", "<a>", "<a", "\n\n", "\n"]
    assert cut(metadata, "<a>>", parse_special=False) == ["<a>", ">"]


def test_decoding_hides_control_unknown_and_unused_tokens():
    kinds = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED, TokenType.UNUSED)
    tokenizer = Tokenizer(bpe(tokens=("<c>", "<unk>", "<é>", "[PAD3]"), token_type=tuple(map(int, kinds))))
    assert tokenizer.decode(range(4)) == "<é>"
    assert tokenizer.decode(range(4), special=True) == "<c><unk><é>"


def test_sentencepiece_prefixes_a_space_after_each_special():
    pieces = {"a": 0.0, "▁a": 0.0}
    assert cut(spm(pieces), "a</s>a</s>") == ["<s>", "▁a", "</s>", "▁a", "</s>"]
    assert cut(spm(pieces, add_space_prefix=False), "a</s>a") == ["<s>", "a", "</s>", "a"]
    assert cut(spm(pieces), "") == ["<s>"]


@pytest.mark.parametrize("name", ["Phi3", "Phi-3.5 Mini"])
def test_phi_3_specials_eat_the_whitespace_that_follows(name):
    metadata = bpe(control=["<|user|>", "<s>"]) | {"general.name": name}
    assert cut(metadata, "<|user|>\n a<s> a") == ["<|user|>", "a", "<s>", "Ġ", "a"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["a"]),
        ({"pre": "llama-bpe"}, ["<b>", "a"]),
        ({"pre": "tekken"}, ["<b>", "a"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, ["a"]),
        ({"add_bos_token": True, "add_eos_token": True}, ["<b>", "a", "<e>"]),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(keys, expected):
    metadata = bpe(control=["<b>", "<e>"], bos_token_id=256, eos_token_id=257, **keys)
    assert cut(metadata, "a") == expected
    assert cut(metadata, "a", add_special=False) == ["a"]


def test_a_text_that_starts_with_bos_gets_no_second():
    assert Tokenizer(spm()).encode("<s>") == [1]


def test_end_tokens_come_from_keys_and_spellings():
    metadata = bpe(control=["<a>", "<b>", "<c>"], normal=["<|im_end|>"], eos_token_id=257, eot_token_id=258)
    assert ends(metadata) == {"<a>", "<b>", "<|im_end|>"}
    assert cut(metadata, "<|im_end|>") == ["<|im_end|>"]
    assert Tokenizer(metadata).piece(256) == b""


def test_gpt_oss_frames_are_shown_and_do_not_end_the_reply():
    assert ends(bpe(control=["<|end|>", "<|start|>"])) == {"<|end|>"}
    metadata = bpe(control=["<|end|>", "<|start|>", "<|return|>", "<|call|>"])
    assert ends(metadata) == {"<|return|>", "<|call|>"}
    assert Tokenizer(metadata).decode(range(256, 260)) == "<|end|><|start|>"


def test_gemma_4_takes_the_closing_s_tag_as_text():
    metadata = bpe(control=["</s>", "<|tool_response>"])
    assert ends(metadata) == {"<|tool_response>"}
    assert Tokenizer(metadata).decode([256]) == "</s>"


@pytest.mark.parametrize("kind", ["normal", "user"])
def test_an_ordinary_token_that_looks_like_an_end_stays_text(kind):
    """Qwen has `</s>` as a normal token, and Gemma 3 as a user-defined one."""
    tokenizer = Tokenizer(bpe(control=["<|im_end|>"], **{kind: ["</s>"]}))
    assert [tokenizer.decode([token], special=True) for token in tokenizer.end_tokens] == ["<|im_end|>"]
    assert tokenizer.decode(tokenizer.encode("<s>old</s>")) == "<s>old</s>"
    assert "</s>" in tokenizer.decode([256, 257])
    assert ends(bpe(eos_token_id=256, **{kind: ["</s>"]})) == {"</s>"}


@pytest.mark.parametrize(("scheme", "later"), [("always", "▁a"), ("first", "a")])
def test_a_metaspace_step_never_adds_a_second_space(scheme, later):
    metadata = spm({"a": 0.0, "▁a": 0.0}, prepend_scheme=scheme)
    assert cut(metadata, "a</s> a</s>a") == ["<s>", "▁a", "</s>", "▁a", "</s>", later]


def test_qwen_composes_its_text_unless_the_file_says_otherwise():
    assert Tokenizer(bpe(pre="qwen2")).encode("e\u0301") == list("é".encode())
    assert Tokenizer(bpe(pre="qwen2", **{"normalizer.nfc": False})).encode("e\u0301") == list(b"e\xcc\x81")

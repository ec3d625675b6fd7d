"""Where each pre-tokenizer cuts, seen through a vocabulary in which every word is one token."""

from functools import cache

import pytest
from vocabularies import bpe, word_revealing_bpe, write_gguf

from llamacore.text.tokenizer import Tokenizer
from llamacore.text.tokenizers.pretokenizers import PRE_TOKENIZERS

TEXTS = (
    "I'M he's 12345",
    "(aB)`+=/\n/x",
    "a  \n\n  b\t ",
    "e\u0301 中文。x",
    "HTMLtoPdf'LL",
    "a\r\n$1, é ½",
    "xաb 한 ！?",
)
CUTS = {
    "default": ["I", "'", "M", " he", "'", "s", " ", "123", "45"],
    "falcon": ["I", "'", "M", " he", "'", "s", " ", "123", "45"],
    "gpt-2": ["I", "'", "M", " he", "'s", " 12345"],
    "smollm": ["I", "'", "M", " he", "'s", " ", "1", "2", "3", "4", "5"],
    "llama-bpe": ["I", "'M", " he", "'s", " ", "123", "45"],
    "qwen2": ["I", "'M", " he", "'s", " ", "1", "2", "3", "4", "5"],
    "qwen35": ["I", "'M", " he", "'s", " ", "1", "2", "3", "4", "5"],
    "tekken": ["I", "'M", " he", "'s", " ", "1", "2", "3", "4", "5"],
    "gpt-4o": ["I'M", " he's", " ", "123", "45"],
    "deepseek-coder": ["I", "'", "M", " he", "'", "s", " ", "1", "2", "3", "4", "5"],
    "deepseek-llm": ["I", "'", "M", " he", "'", "s", " ", "12345"],
    "deepseek-v3": ["I", "'M", " he", "'s", " ", "123", "45"],
    "bloom": ["I'M", " he's", " 12345"],
}


@cache
def revealing():
    return word_revealing_bpe(TEXTS, None) | {"tokenizer.ggml.normalizer.nfc": False}


def words(tokenizer, ids):
    return [tokenizer.decode([token]) for token in ids]


@pytest.mark.parametrize("pre", CUTS)
def test_cuts(pre):
    tokenizer = Tokenizer(revealing() | {"tokenizer.ggml.pre": pre})
    assert words(tokenizer, tokenizer.encode(TEXTS[0])) == CUTS[pre]


@pytest.mark.parametrize("pre", ["qwen35", "tekken", "gpt-4o"])
def test_a_combining_mark_stays_with_its_letter(pre):
    tokenizer = Tokenizer(revealing() | {"tokenizer.ggml.pre": pre})
    assert words(tokenizer, tokenizer.encode("e\u0301 中文")) == ["e\u0301", " 中文"]


def test_a_file_that_names_none_gets_the_default():
    tokenizer = Tokenizer(revealing())
    assert words(tokenizer, tokenizer.encode(TEXTS[0])) == CUTS["default"]


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_cuts_are_those_of_llama_cpp(pre, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    metadata = revealing() | {"tokenizer.ggml.pre": pre}
    # llama.cpp gives Pixtral the pattern of Llama 3, and cuts at combining marks where case counts.
    their_name = "tekken" if pre == "pixtral" else pre
    cuts_marks = r"\p{Lu}\p{Lt}\p{Lm}" in PRE_TOKENIZERS[pre].patterns[0]
    path = write_gguf(tmp_path / "vocabulary.gguf", metadata | {"tokenizer.ggml.pre": their_name})
    ours, theirs = Tokenizer(metadata), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in [text for text in TEXTS if not (cuts_marks and "\u0301" in text)]:
        assert words(ours, ours.encode(text)) == words(ours, theirs.tokenize(text.encode(), add_bos=False))


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_whole_words_and_the_bos_are_those_of_llama_cpp(pre, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    metadata = bpe(["a b"], normal=["xyz"], control=["<bos>"], pre=pre, bos_token_id=258)
    theirs = llama_cpp.Llama(str(write_gguf(tmp_path / "v.gguf", metadata)), vocab_only=True, verbose=False)
    assert Tokenizer(metadata).encode("xyz") == theirs.tokenize(b"xyz")


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "deepseek-llm", "deepseek-v3"])
def test_a_million_spaces(pre):
    text = " " * 1_000_001 + "1"
    assert Tokenizer(bpe(pre=pre)).encode(text) == list(text.encode())

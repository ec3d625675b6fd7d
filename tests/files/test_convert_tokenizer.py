import io
import json

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from tiny_checkpoint import (
    BOS,
    BYTE_LEVEL,
    EOS,
    EOT,
    NOTE,
    added_token,
    byte_level_tokenizer,
    converted,
    edit,
    make_checkpoint,
    read_keys,
)

from llamacore import Tokenizer
from llamacore.errors import ModelFileError, UnsupportedModelError

TEXT = "the other theory is that there are 12 rather thin threads in the weather, é and 🦙"
# As the tokenizer.json files of Llama 3, Qwen2 and Mistral NeMo spell them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "tiny")


def tokenizer_keys(folder):
    keys = read_keys(converted(folder))
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in keys.items()}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return sequence(split, BYTE_LEVEL | {"use_regex": False})


def bpe(**changes):
    return byte_level_tokenizer()["model"] | changes


def template(*texts):
    parts = [{"SpecialToken": {"id": text}} if text != "A" else {"Sequence": {"id": "A"}} for text in texts]
    return {"type": "Sequence", "processors": [BYTE_LEVEL, {"type": "TemplateProcessing", "single": parts}]}


def use_sentencepiece(folder, **changes):
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT[:-9]] * 20),
        model_writer=model,
        vocab_size=310,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options | changes,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    edit(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def replace_model_by_json(folder):
    transformers = pytest.importorskip("transformers")
    transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()


def test_byte_level_tokens(folder):
    keys = tokenizer_keys(folder)
    assert (keys["model"], keys["pre"]) == ("gpt2", "gpt-2")
    assert keys["tokens"][:BOS] == list(bpe()["vocab"])
    assert keys["tokens"][BOS : NOTE + 2] == ["<bos>", "<eos>", "<turn>", "<a note>", "[PAD264]"]
    kinds = [TokenType.NORMAL] * BOS + [TokenType.CONTROL] * 3 + [TokenType.USER_DEFINED]
    assert keys["token_type"] == kinds + [TokenType.UNUSED] * 56
    assert keys["merges"] == ["Ġ t", "h e", "Ġt he", "1 2"]
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (BOS, EOS, False)
    edit(folder / "tokenizer.json", model=bpe(merges=keys["merges"]))
    assert tokenizer_keys(folder) == keys


@pytest.mark.parametrize(
    ("name", "splitter", "ignore_merges"),
    [
        ("smollm", sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), False),
        ("llama-bpe", split_by(LLAMA3), True),
        ("dbrx", split_by(LLAMA3), False),
        ("qwen2", split_by(QWEN2), False),
        ("tekken", split_by(TEKKEN), True),
    ],
)
def test_the_pre_tokenizer_is_named(folder, name, splitter, ignore_merges):
    edit(folder / "tokenizer.json", pre_tokenizer=splitter, model=bpe(ignore_merges=ignore_merges))
    assert tokenizer_keys(folder)["pre"] == name


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"pre_tokenizer": split_by("[a-z]+")}, UnsupportedModelError, r"pre-tokenizer.*\[a-z\]"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, UnsupportedModelError, "pre-tokenizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, UnsupportedModelError, "byte_fallback"),
        ({"normalizer": {"type": "Lowercase"}}, UnsupportedModelError, "Lowercase"),
        ({"model": {"type": "WordPiece"}}, UnsupportedModelError, "WordPiece"),
        ({"model": bpe(ignore_merges=True)}, UnsupportedModelError, "ignore_merges"),
        ({"post_processor": template("<turn>", "A")}, UnsupportedModelError, "<turn>"),
        ({"added_tokens": [added_token(EOS, "<eos>", rstrip=True)]}, UnsupportedModelError, "rstrip"),
        ({"added_tokens": [added_token(EOS, "he")]}, ModelFileError, "'he' has 2 ids"),
        ({"model": bpe(vocab={"a": 320})}, ModelFileError, "only 320 embeddings"),
        ({"model": bpe(vocab=["a"])}, ModelFileError, "tokenizer.json is damaged"),
    ],
)
def test_a_tokenizer_that_gguf_would_get_wrong_is_refused(folder, changes, error, words):
    edit(folder / "tokenizer.json", **changes)
    with pytest.raises(error, match=words):
        converted(folder)


@pytest.mark.parametrize("texts", [("A",), ("<bos>", "A"), ("<bos>", "A", "<eos>")])
def test_the_post_processor_decides_on_bos_and_eos(folder, texts):
    edit(folder / "tokenizer.json", post_processor=template(*texts))
    edit(folder / "tokenizer_config.json", add_bos_token=True)
    keys = tokenizer_keys(folder)
    assert (keys["add_bos_token"], keys["add_eos_token"]) == ("<bos>" in texts, "<eos>" in texts)


def test_every_end_of_text_id_is_kept(folder):
    edit(folder / "generation_config.json", eos_token_id=[EOT, EOS, NOTE], suppress_tokens=[3, 4])
    keys = tokenizer_keys(folder)
    assert [keys[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [EOS, EOT, NOTE]
    assert keys["suppress_tokens"] == [3, 4]
    edit(folder / "generation_config.json", eos_token_id=[1, 2, 3])
    with pytest.raises(UnsupportedModelError, match="eos_token_id"):
        converted(folder)


def test_special_ids_fall_back_on_the_config(folder):
    (folder / "tokenizer_config.json").unlink()
    edit(folder / "config.json", bos_token_id=BOS, eos_token_id=[EOT, EOS], pad_token_id=-1)
    keys = tokenizer_keys(folder)
    ids = {key.removesuffix("_token_id"): keys[key] for key in keys if key.endswith("_token_id")}
    assert ids == {"bos": BOS, "eos": EOT, "eot": EOS}


def test_chat_templates(folder):
    def templates():
        keys = tokenizer_keys(folder)
        return keys.get("chat_template"), keys.get("chat_template.tool_use"), keys.get("chat_templates")

    assert templates() == (None, None, None)
    edit(folder / "tokenizer_config.json", chat_template="a")
    assert templates() == ("a", None, None)
    named = [{"name": "default", "template": "b"}, {"name": "tool_use", "template": "c"}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert templates() == ("b", "c", ["tool_use"])
    (folder / "chat_template.json").write_text('{"chat_template": "a processor\'s"}')
    assert templates() == ("a processor's", None, None)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("d")
    (folder / "chat_template.jinja").write_text("é", encoding="utf-8")
    assert templates() == ("é", "d", ["tool_use"])


def test_sentencepiece_model(folder):
    processor = use_sentencepiece(folder, user_defined_symbols=["<note>"])
    size = processor.vocab_size()
    edit(folder / "added_tokens.json", **{"<turn>": size, "<no embedding>": 320})
    edit(folder / "special_tokens_map.json", additional_special_tokens=["<turn>"])
    keys = tokenizer_keys(folder)
    assert keys["tokens"][: size + 1] == [*map(processor.id_to_piece, range(size)), "<turn>"]
    assert keys["scores"][:size] == list(map(processor.get_score, range(size)))
    kinds = [TokenType(keys["token_type"][i]).name for i in (0, 1, 3, 4, size - 1, size, 319)]
    assert kinds == ["UNKNOWN", "CONTROL", "USER_DEFINED", "BYTE", "NORMAL", "CONTROL", "UNUSED"]
    assert (keys["model"], keys["add_bos_token"], keys["add_space_prefix"]) == ("llama", True, True)
    assert [keys[f"{role}_token_id"] for role in ("unknown", "bos", "eos")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "char"}, "other than BPE"),
        ({"model_type": "unigram"}, "Unigram with byte_fallback"),
        ({"byte_fallback": False}, "byte_fallback"),
        ({"normalization_rule_name": "nfkc"}, "nfkc"),
    ],
)
def test_other_sentencepiece_models_are_refused(folder, changes, words):
    use_sentencepiece(folder, **changes)
    with pytest.raises(UnsupportedModelError, match=words):
        converted(folder)


def test_a_damaged_or_missing_sentencepiece_model(folder):
    use_sentencepiece(folder)
    model = folder / "tokenizer.model"
    for content in (model.read_bytes()[:1000], b"", b"<html></html>"):
        model.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"tokenizer\.model is cut short"):
            converted(folder)
    model.unlink()
    with pytest.raises(ModelFileError, match="neither"):
        converted(folder)


def test_sentencepiece_as_json_keeps_the_order_of_merges(folder):
    use_sentencepiece(folder)
    original = tokenizer_keys(folder)
    replace_model_by_json(folder)
    keys = tokenizer_keys(folder)
    merged = [i for i, text in enumerate(keys["tokens"]) if keys["token_type"][i] == 1 and len(text) > 1]
    assert len(merged) > 20
    assert sorted(merged, key=keys["scores"].__getitem__) == sorted(
        merged, key=original["scores"].__getitem__
    )
    for key in ("tokens", "token_type", "add_bos_token", "add_space_prefix"):
        assert keys[key] == original[key]

    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    edit(folder / "tokenizer.json", model=model | {"merges": model["merges"][1:]})
    with pytest.raises(UnsupportedModelError, match="never merges"):
        converted(folder)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_the_space_after_a_special_token_is_the_original_s(folder, scheme):
    use_sentencepiece(folder)
    replace_model_by_json(folder)
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    edit(folder / "tokenizer.json", pre_tokenizer=metaspace, normalizer=None)
    original, ours = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
        Tokenizer.load(converted(folder)),
    )
    for text in ("the", " the", "the</s>the", "the</s> the", "</s>the</s>"):
        assert ours.encode(text) == original.encode(text).ids


@pytest.mark.parametrize("kind", ["byte-level", "model", "json"])
def test_llama_cpp_gets_the_ids_of_the_original(folder, kind):
    llama_cpp = pytest.importorskip("llama_cpp")
    if kind == "byte-level":
        transformers = pytest.importorskip("transformers")
        expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT)
    else:
        expected = use_sentencepiece(folder).encode(TEXT, add_bos=True)
    if kind == "json":
        replace_model_by_json(folder)
    peer = llama_cpp.Llama(str(converted(folder)), vocab_only=True, verbose=False)
    assert peer.tokenize(TEXT.encode()) == expected

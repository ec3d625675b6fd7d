"""Each family's tokenizer, converted: we and llama.cpp get the ids that the original gives."""

import io
import json
import shutil
import unicodedata

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from tiny_checkpoint import BYTE_LEVEL, added_token, edit
from vocabularies import convert_vocabulary

from llamacore import _core
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.text.tokenizer import Tokenizer

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXTS = [
    "The other theory isn't that there are 1234567 rather thin threads (in 12 THEORIES)... I'M sure!",
    "  def f(x):\n\n\n      return `x`+=$1/2\t# HTMLtoPdf\r\nok",
    "Äpfel, café; мир 中文。한국어 🦙 ﬁne ½",
    "",
]
DECOMPOSED = unicodedata.normalize("NFD", "Äpfel, café")
# As the tokenizer.json files of gpt-oss and BLOOM spell them.
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def steps(*parts):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": parts}}


def pipeline_of(name):
    spec = json.loads(getattr(transformers, name)().backend_tokenizer.to_str())
    return {stage: spec[stage] for stage in ("normalizer", "pre_tokenizer")}


BYTE_LEVEL_FAMILIES = {
    "qwen2": lambda: pipeline_of("Qwen2Tokenizer"),
    "qwen35": lambda: pipeline_of("Qwen3_5Tokenizer"),
    "mpt": lambda: pipeline_of("GPTNeoXTokenizer"),
    "gpt-4o": lambda: steps(split(O200K), BYTE_LEVEL | {"use_regex": False}),
    "bloom": lambda: steps(split(BLOOM), BYTE_LEVEL | {"use_regex": False}),
    "deepseek-v3": lambda: steps(
        split(r"\p{N}{1,3}"),
        split("[一-龥\u3040-ゟ゠-ヿ]+"),
        split(
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
            "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
        ),
        BYTE_LEVEL | {"use_regex": False},
    ),
    "falcon": lambda: steps(
        {"type": "Punctuation", "behavior": "Contiguous"},
        BYTE_LEVEL,
        {"type": "Digits", "individual_digits": False},
        split("[0-9][0-9][0-9]"),
    ),
}


def train(pipeline, texts, alphabet=()):
    """Merges until each word of the texts is one token, so that any other cut shows."""
    empty = {"version": "1.0", "model": {"type": "BPE", "vocab": {}, "merges": []}}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(empty | pipeline))
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return json.loads(tokenizer.to_str())


def byte_level(pre):
    return train(BYTE_LEVEL_FAMILIES[pre](), TEXTS, tokenizers.pre_tokenizers.ByteLevel.alphabet())


def on_characters(*, every_pair):
    """A BPE with byte fallback. Those made from a SentencePiece model list every pair that forms a token."""
    spec = train({}, [word for text in TEXTS[:2] for word in text.replace(" ", "\n▁").split()], "\n")
    texts = ["<unk>", *BYTES, "▁▁", "\n\n", *spec["model"]["vocab"]]
    merges = [["\n", "\n"], ["▁", "▁"], *spec["model"]["merges"]]
    if every_pair:
        pairs = [[text[:cut], text[cut:]] for text in texts for cut in range(1, len(text))]
        merges = [pair for pair in pairs if set(pair) <= set(texts)]
    vocab = {text: index for index, text in enumerate(texts)}
    spec["model"] |= {"vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    return spec


def save(folder, spec, added, model_type="llama", **settings):
    """A checkpoint without weights. `added` maps each added token to its flags."""
    vocab = spec["model"]["vocab"]
    ids = vocab | {text: len(vocab) + i for i, text in enumerate(t for t in added if t not in vocab)}
    spec["added_tokens"] = [added_token(ids[text], text, **flags) for text, flags in added.items()]
    edit(folder / "tokenizer.json", **spec)
    edit(folder / "tokenizer_config.json", **settings)
    edit(folder / "config.json", model_type=model_type, vocab_size=len(ids) + 3)
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def open_converted(folder, name="model"):
    path = convert_vocabulary(folder, folder / "vocabulary.gguf", name)
    metadata = _core.Gguf(bytes(path)).metadata
    return Tokenizer(metadata), {key.removeprefix("tokenizer.ggml."): metadata[key] for key in metadata}


def check_llama_cpp(folder, ours, texts):
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(str(folder / "vocabulary.gguf"), vocab_only=True, verbose=False)
    for text in texts:
        assert peer.tokenize(text.encode(), special=True) == ours.encode(text)


def ends(tokenizer):
    return {tokenizer.decode([token], special=True) for token in tokenizer.end_tokens}


@pytest.mark.parametrize("pre", BYTE_LEVEL_FAMILIES)
def test_byte_level_families(tmp_path, pre):
    added = {"<|endoftext|>": {}, "<think>": {"special": False}, "    ": {"special": False}}
    original = save(tmp_path, byte_level(pre), added, eos_token="<|endoftext|>")
    ours, keys = open_converted(tmp_path)
    assert (keys["pre"], ends(ours)) == (pre, {"<|endoftext|>"})
    texts = [*TEXTS, "a <think> the<|endoftext|> 12"]
    for text in [*texts, DECOMPOSED]:
        assert ours.encode(text) == original.encode(text).ids
    check_llama_cpp(tmp_path, ours, texts)


def test_gpt_oss_takes_whole_words_and_ends_at_return_and_call(tmp_path):
    spec = byte_level("gpt-4o")
    spec["model"]["vocab"]["xyz"] = len(spec["model"]["vocab"])
    spec["model"]["ignore_merges"] = True
    added = {f"<|{name}|>": {} for name in ("endoftext", "return", "start", "end", "message", "call")}
    original = save(tmp_path, spec, added, eos_token="<|return|>")
    ours, _ = open_converted(tmp_path)
    text = "<|start|>xyz<|message|>the<|end|>"
    assert (ours.encode(text), ours.decode(ours.encode(text))) == (original.encode(text).ids, text)
    assert ends(ours) == {"<|endoftext|>", "<|return|>", "<|call|>"}


def test_a_qwen_embedding_model_closes_a_text_with_a_token_that_is_not_its_eos(tmp_path):
    original = save(
        tmp_path, byte_level("qwen2"), {"<|endoftext|>": {}, "<|im_end|>": {}}, eos_token="<|im_end|>"
    )
    original.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", original.token_to_id("<|endoftext|>"))]
    )
    original.save(str(tmp_path / "tokenizer.json"))
    ours, _ = open_converted(tmp_path)
    assert ours.encode_documents(TEXTS) == [original.encode(text).ids for text in TEXTS]
    assert ends(ours) == {"<|endoftext|>", "<|im_end|>"}


def test_well_known_end_tokens_need_no_key(tmp_path):
    names = ["<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<a>", "<b>"]
    original = save(tmp_path, byte_level("qwen2"), {name: {} for name in names}, eos_token=names[0])
    edit(tmp_path / "generation_config.json", eos_token_id=list(map(original.token_to_id, names)))
    assert ends(open_converted(tmp_path)[0]) == set(names)


def test_qwen_from_vocab_and_merges(tmp_path):
    original = save(tmp_path, byte_level("qwen2"), {}, tokenizer_class="Qwen2Tokenizer")
    original.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    ours, _ = open_converted(tmp_path)
    for text in [*TEXTS, DECOMPOSED]:
        assert ours.encode(text) == original.encode(text).ids
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="CLIPTokenizer")
    with pytest.raises(UnsupportedModelError, match="CLIPTokenizer"):
        open_converted(tmp_path)


@pytest.mark.parametrize(("model_type", "kind"), [("gemma3_text", "llama"), ("gemma4_text", "gemma4")])
def test_gemma(tmp_path, model_type, kind):
    spec = on_characters(every_pair=kind == "llama") | pipeline_of("GemmaTokenizer")
    added = {name: {} for name in ("<bos>", "<eos>", "<end_of_turn>", "<|channel>")}
    added |= {name: {"special": False} for name in ("▁▁", "\n\n", "<table>") if kind == "llama"}
    original = save(tmp_path, spec, added, model_type, bos_token="<bos>", eos_token="<eos>")
    ours, keys = open_converted(tmp_path)
    assert (keys["model"], ends(ours)) == (kind, {"<eos>", "<end_of_turn>"})
    texts = [*TEXTS, "the<table> the<end_of_turn>\n<|channel> the"]
    for text in texts:
        assert ours.encode(text) == [ours.bos, *original.encode(text).ids]
    assert ours.decode(ours.encode(TEXTS[1])) == TEXTS[1]
    assert ours.decode(ours.encode("<|channel>")) == ("<|channel>" if kind == "gemma4" else "")
    check_llama_cpp(tmp_path, ours, texts)


def test_gemma_with_tokenizer_model_alone_and_beside_tokenizer_json(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2] * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        user_defined_symbols=["<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "<table>"],
        num_threads=1,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    edit(tmp_path / "config.json", model_type="gemma2", vocab_size=400, bos_token_id=1, eos_token_id=2)
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    texts = [*TEXTS, "the<table>    the<end_of_turn>\n"]
    ours, _ = open_converted(tmp_path)
    assert [ours.encode(text) for text in texts] == original.encode(texts, add_bos=True)
    assert ours.decode(ours.encode(TEXTS[1])) == TEXTS[1]
    check_llama_cpp(tmp_path, ours, texts)

    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "mask_token": None}
    transformers.GemmaTokenizer.from_pretrained(tmp_path, add_bos_token=True, **specials).save_pretrained(
        tmp_path
    )
    ours, _ = open_converted(tmp_path)
    assert [ours.encode(text) for text in texts] == original.encode(texts, add_bos=True)


def test_phi_3_specials_swallow_whitespace_under_any_name(tmp_path):
    marks = [{"type": "Prepend", "prepend": "▁"}, pipeline_of("GemmaTokenizer")["normalizer"]]
    spec = on_characters(every_pair=True) | {"normalizer": {"type": "Sequence", "normalizers": marks}}
    added = {name: {} for name in ("<unk>", "<s>", "<|endoftext|>")}
    added |= {name: {"rstrip": True} for name in ("</s>", "<|user|>", "<|end|>")}
    settings = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "add_bos_token": False}
    original = save(tmp_path, spec, added, "phi3", **settings)
    ours, keys = open_converted(tmp_path, "tuned")
    texts = [*TEXTS, "<|user|>\n the<|end|>\n<|endoftext|>\nthe"]
    assert [ours.encode(text) for text in texts] == [original.encode(text).ids for text in texts]
    assert (keys["general.name"], ends(ours)) == ("tuned (Phi-3)", {"</s>", "<|end|>", "<|endoftext|>"})
    check_llama_cpp(tmp_path, ours, texts)


def test_phi_4_specials_swallow_whitespace_without_the_name(tmp_path):
    added = {"<|user|>": {"rstrip": True}, "<|sep|>": {"lstrip": True, "rstrip": True}, "<a>": {}}
    original = save(tmp_path, byte_level("gpt-4o"), added, "phi3")
    ours, keys = open_converted(tmp_path)
    text = " <|user|>\n the <a> the \n<|sep|> <|sep|> the"
    assert (ours.encode(text), keys["general.name"]) == (original.encode(text).ids, "model")


def download(repo, folder):
    names = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model"]
    ignore = shutil.ignore_patterns("*.safetensors")  # which another test may have put in the cache
    return shutil.copytree(snapshot_download(repo, allow_patterns=names), folder, ignore=ignore)


@pytest.mark.parametrize(
    ("repo", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ("bert", None)),
        ("google-bert/bert-base-cased", ("bert", None)),
        ("FacebookAI/roberta-base", ("gpt2", "roberta-bpe")),
        ("FacebookAI/xlm-roberta-base", ("t5", None)),
    ],
)
def test_published_tokenizers_with_and_without_tokenizer_json(tmp_path, repo, kind):
    folder = download(repo, tmp_path / "model")
    original = transformers.AutoTokenizer.from_pretrained(folder)
    ours, keys = open_converted(folder)
    assert (keys["model"], keys.get("pre")) == kind
    texts = [*TEXTS, DECOMPOSED, f"a{original.sep_token}b"]
    assert [ours.encode(text) for text in texts] == original(texts)["input_ids"]
    assert (
        ours.encode_documents(TEXTS, limit=9) == original(TEXTS, truncation=True, max_length=9)["input_ids"]
    )
    for limit in (9, 10, 60, 500):
        expected = original(*TEXTS[:2], truncation=True, max_length=limit)
        ids, start = ours.encode_pair(*TEXTS[:2], limit=limit)
        assert (ids, start) == (expected["input_ids"], expected.sequence_ids().index(1))

    (folder / "tokenizer.json").unlink()
    _, older = open_converted(folder)
    assert [key for key in older if older[key] != keys[key]] == []
    assert {key.removesuffix("_token_id") for key in keys.keys() - older.keys()} <= {"mask", "lstrip_tokens"}
    # llama.cpp strips the accents of a Korean syllable down to its first letter.
    check_llama_cpp(folder, ours, [text.replace("한국어", "") for text in texts])


UNIGRAM = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["▁", -1], ["a", -2], ["▁a", -2]]}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model": UNIGRAM | {"byte_fallback": True}}, UnsupportedModelError, "byte_fallback"),
        ({"normalizer": {"type": "Lowercase"}}, UnsupportedModelError, "Lowercase"),
        ({"pre_tokenizer": None}, UnsupportedModelError, "spaces"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, ModelFileError, "charsmap"),
    ],
)
def test_a_unigram_that_gguf_would_get_wrong_is_refused(tmp_path, changes, error, words):
    edit(tmp_path / "config.json", vocab_size=4)
    edit(tmp_path / "tokenizer.json", **{"model": UNIGRAM, "pre_tokenizer": METASPACE} | changes)
    with pytest.raises(error, match=words):
        open_converted(tmp_path)

import numpy as np
import pytest
from cache import busy_bytes
from families import ENCODERS, RERANKERS, run
from reference import error
from rewriting import rewrite

from llamacore import Context, ContextOverflowError, Model, UnsupportedModelError, convert, perplexity

MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["a cat sat on the mat, and then it went out.", "", "it is 5 to 12!", "tea " * 25]
SENTENCE = "the Berlin river café 1871 runs north, quickly; 東京 is not a [SEP] small town. Why? naïve 🦙"
BOUND = 2**-9  # keys and values are rounded to float16


@pytest.fixture(scope="module")
def minilm():
    return Model(MINILM)


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_give_the_hidden_states_of_transformers(family, name, isa):
    case = family(name)
    model = Model(case.path, batch_size=30)
    states = [run(case.model, ids) for ids in model.tokenizer.encode_documents(TEXTS)]
    for pooling, pool in {
        "mean": lambda x: x.mean(0),
        "cls": lambda x: x[0],
        "last": lambda x: x[-1],
    }.items():
        assert error(model.embed(TEXTS, pooling=pooling, normalize=False), list(map(pool, states))) < BOUND
    assert busy_bytes(model) == 0


@pytest.mark.parametrize("name", ["qwen3", "qwen35", "gemma3"])
def test_a_decoder_embeds_long_texts_in_pieces(family, name):
    case = family(name)
    model, texts = Model(case.path, batch_size=30), [TEXTS[0], "ab", "cd", TEXTS[3]]
    states = [run(case.model.model, ids) for ids in model.tokenizer.encode_documents(texts)]
    assert error(model.embed(texts, pooling="last", normalize=False), [x[-1] for x in states]) < BOUND
    assert error(model.embed(texts, pooling="mean", normalize=False), [x.mean(0) for x in states]) < BOUND


@pytest.mark.parametrize("name", RERANKERS)
def test_cross_encoders_give_the_scores_of_transformers(family, name):
    case = family(name)
    model, expected = Model(case.path), []
    for text in TEXTS:
        ids, start = model.tokenizer.encode_pair("is it tea?", text)
        segments = [int(i >= start and name == "bert-cross") for i in range(len(ids))]
        expected += run(case.model, ids, token_type_ids=segments).tolist()
    assert model.rerank("is it tea?", TEXTS) == pytest.approx(expected, abs=BOUND)


def test_a_qwen_reranker_gives_the_chance_of_yes(family, tmp_path):
    def add_head(tensors):
        tensors["cls.output.weight"] = tensors["token_embd.weight"][[20, 21]]

    case = family("qwen3")
    keys = {
        "tokenizer.chat_template.rerank": "<bos>Q: {query}\nD: {document}<eos>A:",
        "qwen3.pooling_type": 4,
    }
    model = Model(rewrite(case.path, tmp_path / "m.gguf", add_head, keys), context_size=40)
    bare = lambda text: model.tokenizer.encode(text, add_special=False, parse_special=False)  # noqa: E731
    expected, documents = [], ["<eos>{query}", "x" * 100]
    for document in documents:
        middle = bare(f"Q: {{document}}\nD: {document}")[:36]
        ids = [model.tokenizer.bos, *middle, model.tokenizer.eos, *bare("A:")]
        yes, no = run(case.model, ids)[-1, [20, 21]]
        expected.append(1 / (1 + np.exp(no - yes)))
    assert model.rerank("{document}", documents, truncate=True) == pytest.approx(expected, abs=BOUND)


def test_mixed_texts_alone_and_together(minilm):
    rng = np.random.default_rng(0)
    texts = ["", *(" ".join(rng.choice(SENTENCE.split(), rng.integers(1, 30))) for _ in range(299))]
    vectors = minilm.embed(texts)
    assert (vectors.shape, vectors.dtype) == ((300, 384), np.float32)
    assert np.array_equal(vectors, [minilm.embed([text])[0] for text in texts])
    assert np.array_equal(vectors[:9], minilm.embed(texts[:9], pooling="mean"))
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-6)

    transformers = pytest.importorskip("transformers")
    original = transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM, split_special_tokens=True)
    texts = [*texts[:60], "word " * 254]
    for text, vector in zip(texts, minilm.embed(texts), strict=True):
        expected = run(original, tokenizer(text)["input_ids"]).mean(0)
        assert vector @ expected / np.linalg.norm(expected) > 0.999


def test_a_text_past_the_checkpoints_own_length(minilm):
    with pytest.raises(ContextOverflowError, match=r"index 1 has more than the 256 tokens.*truncate=True"):
        minilm.embed(["a", "word " * 255])
    assert np.array_equal(minilm.embed(["word " * 2000], truncate=True), minilm.embed(["word " * 254]))
    assert Model(MINILM, context_size=512).embed(["word " * 510]).shape == (1, 384)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_lengths_and_prompts_are_those_of_sentence_transformers(tmp_path, include_prompt):
    library = pytest.importorskip("sentence_transformers")
    prompts = {"query": "Represent this question: ", "passage": "passage: "}
    original = library.SentenceTransformer(MINILM, prompts=prompts, default_prompt_name="query", device="cpu")
    original.set_pooling_include_prompt(include_prompt)
    original.save(str(tmp_path / "saved"))
    model, texts = Model(tmp_path / "saved", quantize="F16"), ["A cat.", SENTENCE.replace("[SEP]", "") * 20]
    assert [model.embedding_prompt(name) for name in (None, "passage", "")] == [*prompts.values(), ""]
    for name in (None, "passage"):
        ours = model.embed(texts, prompt_name=name, truncate=True)
        assert (ours * original.encode(texts, prompt_name=name)).sum(1).min() > 0.9999
    assert model.embed(texts[:1], prompt_name="")[0] @ original.encode(texts[0], prompt="") > 0.9999
    with pytest.raises(ValueError, match=r"no prompt named 'doc'.*passage"):
        model.embed(texts, prompt_name="doc")


def test_a_real_cross_encoder(tmp_path):
    transformers = pytest.importorskip("transformers")
    query = "How many people live in Berlin?"
    documents = ["Berlin has 3.5 million inhabitants.", "Berlin is known for its museums.", "Cats purr.", "a"]
    original = transformers.AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CROSS_ENCODER)
    pairs = [tokenizer(query, document) for document in documents]
    expected = [run(original, pair["input_ids"], token_type_ids=pair["token_type_ids"])[0] for pair in pairs]
    scores = Model(convert(CROSS_ENCODER, tmp_path / "m.gguf")).rerank(query, documents)
    assert scores == pytest.approx(expected, abs=0.01)  # of scores from -11 to 9, with float16 weights
    assert list(np.argsort(Model(CROSS_ENCODER).rerank(query, documents))) == list(np.argsort(expected))


def test_dimensions_cut_a_vector_before_it_is_normalized(minilm):
    start = minilm.embed(TEXTS, normalize=False)[:, :32]
    assert np.allclose(
        minilm.embed(TEXTS, dimensions=32), start / np.linalg.norm(start, axis=1, keepdims=True)
    )
    with pytest.raises(ValueError, match="dimensions must be at most 384"):
        minilm.embed(TEXTS, dimensions=385)


def test_wrong_calls(minilm, tiny):
    assert minilm.embed([]).shape == (0, 384)
    for call, fault, words in [
        (lambda: minilm.embed("one text"), TypeError, "not one str"),
        (lambda: minilm.embed(["a", None]), TypeError, "index 1"),
        (lambda: minilm.embed(["a"], pooling="max"), ValueError, "'mean' or 'cls' or 'last'"),
        (lambda: tiny.embed(["a"]), ValueError, "pooling="),
        (lambda: minilm.rerank("a", ["b"]), UnsupportedModelError, "ranking head"),
        (lambda: minilm.generate("a"), UnsupportedModelError, "embed"),
        (lambda: minilm.score("a", ["b"]), UnsupportedModelError, "embed"),
        (lambda: minilm.chat(), UnsupportedModelError, "embed"),
        (lambda: Context(minilm), UnsupportedModelError, "embed"),
        (lambda: perplexity(minilm, "a " * 600), UnsupportedModelError, "embed"),
    ]:
        with pytest.raises(fault, match=words):
            call()

"""`Model.classify`."""

import numpy as np
import pytest
from cache import record_steps
from pictures import picture, question, write_image_model
from rewriting import adapter_for

from llamacore import Context, ContextOverflowError, Model

PROMPTS = [f"Review {n}: " + "so good " * (n % 7) + "Verdict:" for n in range(70)]


def chances(model, start, endings):
    """The chance of each ending, from the logits of one whole sequence after another."""
    results = []
    for ending in endings:
        logits = np.float64(Context(model).eval([*start, *ending[:-1]], all_logits=True))[len(start) - 1 :]
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        results.append(np.exp(logprobs[np.arange(len(ending)), list(ending)].sum()))
    return np.array(results)


def shares(values):
    return pytest.approx(np.array(values) / sum(values), rel=1e-4)


@pytest.mark.parametrize("name", ["qwen2", "gemma2", "qwen35"])
def test_labels_of_several_tokens_and_each_prompt_computed_once(family, name):
    model, labels = Model(family(name).path), ["yes", "yet", "no", "?"]
    encode = model.tokenizer.encode
    endings = [encode(label, add_special=False) for label in labels]
    prompts = [np.random.default_rng(n).integers(5, 256, 5 + n).tolist() for n in range(70)]
    steps = record_steps(model)
    results = model.classify(prompts, labels)
    paths = {tuple(ending[:-1]) for ending in endings}
    assert sum(map(sum, steps)) <= sum(map(len, prompts)) + 70 * sum(map(len, paths))
    assert len(steps) < 25
    assert (results.shape, results.dtype) == ((70, 4), np.float32)
    for index in (0, 40, 69):
        assert results[index] == shares(chances(model, prompts[index], endings))
        assert np.array_equal(results[index], model.classify([prompts[index]], labels)[0])


def test_a_text_counts_for_the_longest_label_that_it_starts_with(tiny):
    start = tiny.tokenizer.encode("Stars:")
    one, ten, hundred, twelve, two = chances(tiny, start, [b"1", b"10", b"100", b"12", b"2"])
    [result] = tiny.classify(["Stars:"], ["1", "10", "100", "12", "2"])
    assert result == shares([one - ten - twelve, ten - hundred, hundred, twelve, two])


@pytest.mark.parametrize(
    ("past", "opening"),
    [("<think></think>", "<think>"), ("", "<think>{% if not enable_thinking %}</think>{% endif %}")],
)
def test_a_label_begins_the_answer_after_any_empty_reasoning(tiny_file, past, opening):
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}" + past + "{% endif %}"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<assistant>" + opening + "{% endif %}"
    )
    model = Model(tiny_file, chat_template=template)
    [result] = model.classify([[{"role": "user", "content": "Hi"}]], ["ab", "c"])
    assert result == shares(
        chances(model, model.tokenizer.encode("<user>Hi<assistant><think></think>"), [b"ab", b"c"])
    )


def test_a_small_budget_an_adapter_and_images(tiny, tiny_file, tmp_path, tmp_path_factory):
    labels = ["good", "bad"]
    budget = Context(tiny)._state.sequence.bytes_for(128)
    assert np.array_equal(
        Model(tiny_file, cache_bytes=budget).classify(PROMPTS, labels), tiny.classify(PROMPTS, labels)
    )
    lora, merged = adapter_for(tiny_file, tmp_path)
    assert tiny.classify(PROMPTS[:3], labels, lora=lora) == pytest.approx(
        Model(merged).classify(PROMPTS[:3], labels), rel=0.01
    )
    model, prompts = (
        Model(write_image_model(tmp_path_factory.mktemp("images"))),
        [question("a", picture(n)) for n in (1, 2)],
    )
    for prompt, result in zip(prompts, model.classify(prompts, labels), strict=True):
        assert result == shares(np.exp(np.float64(model.score(prompt, labels))))


def test_a_column_with_its_progress(tiny):
    pandas, calls = pytest.importorskip("pandas"), []
    table = pandas.DataFrame({"text": PROMPTS}, index=range(70, 0, -1))
    results = tiny.classify(table["text"], np.array(["a", "b"]), progress=lambda *call: calls.append(call))
    assert np.array_equal(results, tiny.classify(PROMPTS, ["a", "b"]))
    assert calls[-1] == (70, 70)
    with pytest.raises(TypeError, match="pass the column"):
        tiny.classify(table, ["a"])


def test_a_real_model_and_a_prompt_that_ends_in_a_space(smol):
    prompts = [f"The capital of {country} is" for country in ("France", "Italy")]
    results = smol.classify(prompts, [" Rome", " Paris", " Ouagadougou"])
    assert results.argmax(1).tolist() == [1, 0]
    assert np.array_equal(
        smol.classify([each + " " for each in prompts], ["Rome", "Paris", "Ouagadougou"]), results
    )


def test_wrong_input_is_refused_before_any_work(tiny_file):
    tiny = Model(tiny_file)
    steps = record_steps(tiny)
    assert tiny.classify([], ["a", "b"]).shape == (0, 2)
    for prompts, labels, fault, words in [
        ("text", ["a"], TypeError, "prompts must be a list"),
        (["text"], "ab", TypeError, "labels must be a list"),
        (["text"], [], ValueError, "labels is empty"),
        (["text"], ["a", ""], ValueError, "cannot be empty"),
        (["text"], [1, 2], TypeError, "must be strings"),
        (["text"], ["a", "b", "a"], ValueError, "'a' and 'a' are the same"),
        ([*PROMPTS, float("nan")], ["a"], TypeError, "a prompt is one str"),
        (["text", "a" * 510], ["long"], ContextOverflowError, "512"),
    ]:
        with pytest.raises(fault, match=words):
            tiny.classify(prompts, labels)
    assert not steps

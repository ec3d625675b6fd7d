import pytest
from cache import busy_bytes, record_steps
from tiny_model import TinyModel, reciter

from llamacore import Context, Model
from llamacore.runtime import engine
from llamacore.runtime.drafts import NgramDrafter

LONG = {"max_tokens": 200, "ignore_eos": True, "seed": 1}
TEXT = "".join(map(chr, range(48, 123)))


@pytest.fixture(autouse=True)
def single_steps(monkeypatch):
    """A tiny model would otherwise sample dozens of tokens between two chances to propose draft tokens."""
    monkeypatch.setattr(engine, "_BURST_SECONDS", 0)


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    model = TinyModel()
    model.tensors["blk.1.ffn_down.weight"][0][:] *= 0.7
    return Model(model.write(tmp_path_factory.mktemp("relative") / "m.gguf"))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 2, "logprobs": 2},
        {"temperature": 0.3, "repeat_penalty": 1.05, "dry_multiplier": 0.01},
        {"mirostat": 2, "mirostat_tau": 1},
        {"top_k": 2, "xtc_probability": 0.1},
    ],
)
@pytest.mark.parametrize("size", [512, 40])
def test_guesses_never_change_the_output(tiny_file, relative, options, size):
    model = Model(tiny_file)
    options = LONG | options | {"logit_bias": dict.fromkeys(range(3), 6)}  # so that the text repeats itself
    plain = Context(model, size=size)
    expected, logits = plain.generate("abc", draft=None, **options), plain.eval([1])
    for draft in ("auto", relative, model):
        context, steps = Context(model, size=size), record_steps(model)
        assert context.generate("abc", draft=draft, **options) == expected
        assert max(map(sum, steps)) > 1
        assert (context.eval([1]) == logits).all()


def test_copying_takes_few_steps(tmp_path):
    model = Model(reciter(TEXT).write(tmp_path / "m.gguf"))
    steps = record_steps(model)
    assert model.generate(f"{TEXT}\n").text == TEXT
    assert len(steps) < len(TEXT) / 5
    for options, text in [({"max_tokens": 37}, TEXT[:37]), ({"stop": "ab"}, TEXT.partition("a")[0])]:
        assert model.generate(f"{TEXT}\n", **options).text == text


def test_a_draft_model_that_misses_is_left_alone(tiny_file, tmp_path):
    model, stranger = Model(tiny_file), Model(reciter("abc").write(tmp_path / "m.gguf"))
    steps = record_steps(model)
    assert model.generate("a", draft=stranger, **LONG) == Model(tiny_file).generate("a", draft=None, **LONG)
    assert 200 < sum(map(sum, steps)) < 200 * 1.2
    assert busy_bytes(stranger) == 0


def test_guessing_from_the_text_backs_off_and_comes_back():
    drafter, tokens, guessed = NgramDrafter(), [], []
    misleading = [token for n in range(40) for token in (1, 2, 3, 4, 100 + n)]
    for token in misleading + list(range(200, 230)) * 3:
        tokens.append(token)
        guessed.append(len(drafter.propose(tokens, 15, 0.35)))
    assert [guessed[n] for n in range(153, 200, 5)] == [0] * 10  # after "1 2 3 4", where it always misses
    assert guessed[-1] == 15


def test_wrong_drafts(tiny, smol, tiny_file):
    with Model(tiny_file) as closed:
        pass
    for draft, error, words in [
        ("ngram", ValueError, "'auto', None or a Model"),
        (True, TypeError, "'auto', None or a Model"),
        (smol, ValueError, "another vocabulary"),
        (closed, ValueError, "draft model is closed"),
    ]:
        with pytest.raises(error, match=words):
            tiny.stream("a", draft=draft)


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "nemotron_h"])
def test_recurrent_state_returns_to_the_last_accepted_token(family, name):
    model, small = Model(family(name).path), Model(family(name).path, cache_type="q4_0")
    for draft, more in [("auto", {"logit_bias": dict.fromkeys(range(2), 6)}), (small, {"temperature": 0.1})]:
        options = LONG | {"max_tokens": 80, "logprobs": 1} | more
        expected = Model(family(name).path).generate("abc", draft=None, **options)
        steps = record_steps(model)
        assert model.generate("abc", draft=draft, **options) == expected
        verified = sum(map(sum, steps[1:])) - len(steps[1:])
        assert 0 < 80 - len(steps) < verified  # some draft tokens were accepted, and some rejected
        assert max(map(sum, steps)) <= 8
    assert busy_bytes(model) == 0

"""What happens at the end of the context."""

import numpy as np
import pytest
from scripts import script

from llamacore import Context, ContextOverflowError, Model

TOKENS = np.random.default_rng(0).integers(0, 256, 400).tolist()
LONG = {"max_tokens": 150, "ignore_eos": True, "seed": 1}
ASK = [{"role": "user", "content": "Go on."}]


@pytest.fixture(scope="module")
def small(tiny_file):
    return Model(tiny_file, context_size=100)


@pytest.mark.parametrize("length", [10, 99, 100])
def test_a_models_calls_stop_unless_asked_to_shift(small, length):
    prompt = TOKENS[:length]
    stopped, shifted = small.generate(prompt, **LONG), small.generate(prompt, overflow="shift", **LONG)
    assert (stopped.finish_reason, stopped.usage.dropped_tokens) == ("length", 0)
    assert stopped.tokens == shifted.tokens[: 100 - length]
    assert (len(shifted.tokens), shifted.usage.dropped_tokens) == (150, length + 50)
    assert shifted == Context(small).generate(prompt, **LONG)
    assert small.generate_many([prompt], **LONG) == [stopped]


@pytest.mark.parametrize("own", ["shift", "error"])
def test_a_context_stops_for_messages_and_the_option_overrides_it(small, own):
    for prompt, option, length in [(ASK, None, 100), ("a", "stop", 100), ("a", "shift", 151)]:
        context = Context(small, overflow=own)
        result = context.generate(prompt, overflow=option, **LONG)
        assert (len(context), result.finish_reason) == (length, "length")
        assert result.usage.dropped_tokens == context.dropped == length - 100
    with pytest.raises(ContextOverflowError, match=r"152 tokens.* 100"):
        context.generate([*context.tokens, 1], overflow="stop")
    with pytest.raises(ValueError, match="'stop' or 'shift'"):
        context.generate("a", overflow="error")


def test_a_long_text_may_extend_a_context_that_shifts(small):
    context = Context(small)
    context.eval(list(b"abc"))
    result = context.generate("abc" + "d" * 5000, max_tokens=1, ignore_eos=True)
    assert result.usage.dropped_tokens == 5004 - 100
    with pytest.raises(ContextOverflowError, match="holds 100"):
        context.generate("x" * 20_000)


def test_a_password_is_never_forgotten(smol):
    filler = "The weather is mild, and the harbour is quiet today. " * 14
    messages = [
        {"role": "system", "content": f"The password is PLUM-7391. {filler}"},
        {"role": "user", "content": "Count from one to twelve, and then repeat the password."},
    ]
    size = len(smol.tokenizer.encode_chat(messages)) + 8
    result = Model(smol.path, context_size=size).generate(messages, temperature=0, ignore_eos=True)
    assert result.finish_reason == "length"
    assert result.tokens == smol.generate(messages, temperature=0, ignore_eos=True, max_tokens=8).tokens


def test_a_huge_prompt_is_refused_in_little_memory_by_every_call(tiny_file):
    code = """
        import resource
        model, text = llamacore.Model(path), "2026-01-01 12:00:00 INFO request 4711 served\\n" * 900_000
        context, messages = llamacore.Context(model), [{"role": "user", "content": text}]
        context.generate("a", max_tokens=1)
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, -1))
        for call in [
            lambda: model.generate(text),
            lambda: model.generate(messages),
            lambda: model.generate_many([text]),
            lambda: context.generate(text),
            lambda: model.chat().send(text),
            lambda: model.chat(text),
            lambda: model.score(text, ["a"]),
            lambda: model.score("a", [text]),
            lambda: model.embed([text], pooling="mean"),
        ]:
            try:
                call()
            except llamacore.ContextOverflowError:
                print("refused")
        print(model.embed([text], pooling="mean", truncate=True).shape)
        """
    assert script(code, tiny_file) == "refused\n" * 9 + "(1, 48)\n"

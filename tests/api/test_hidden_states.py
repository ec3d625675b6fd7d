"""`Model.hidden_states`."""

from concurrent.futures import ThreadPoolExecutor

import families
import numpy as np
import pytest
from rewriting import adapter_for, tensors_of

from llamacore import Context, ContextOverflowError, Model, UnsupportedModelError

PROMPT = np.random.default_rng(0).integers(5, 256, 50).tolist()


@pytest.mark.parametrize(
    "name", [*families.REPRESENTATIVES, *families.ENCODERS, "bloom", "granite", "phi3-longrope", "qwen4exp"]
)
def test_they_are_those_of_transformers(family, name):
    torch, case = pytest.importorskip("torch"), family(name)
    with torch.no_grad():
        expected = case.model(torch.tensor([case.tokens]), output_hidden_states=True).hidden_states
    layers = [-1] if name == "qwen4exp" else None
    states = Model(case.path, batch_size=32).hidden_states(case.tokens, layers)
    for ours, theirs in zip(states, expected[-1:] if layers else expected, strict=True):
        # Keys and values are rounded to float16.
        assert np.abs(ours - theirs[0].numpy()).max() <= 2**-8 * np.abs(ours).max()


def test_the_first_are_the_embeddings_and_the_last_give_the_logits(tiny, tiny_file):
    states, weights = tiny.hidden_states(PROMPT), tensors_of(tiny_file)
    assert (states.shape, states.dtype) == ((3, 50, 48), np.float32)
    assert np.array_equal(states[0], weights["token_embd.weight"][PROMPT])
    logits = Context(tiny).eval(PROMPT, all_logits=True)
    assert np.allclose(states[-1] @ weights["output.weight"].T, logits, atol=1e-5)
    assert np.array_equal(tiny.hidden_states(PROMPT, [-1, 0, 1, 2]), states[[2, 0, 1, 2]])
    messages = [{"role": "user", "content": "Hi"}]
    assert np.array_equal(
        tiny.hidden_states(messages), tiny.hidden_states(tiny.tokenizer.encode_chat(messages))
    )


def test_other_calls_in_the_batch_change_nothing(tiny, tiny_file, tmp_path):
    model, options = Model(tiny_file, batch_size=16), {"max_tokens": 30, "seed": 1, "ignore_eos": True}
    with model.stream(PROMPT, **options) as stream, ThreadPoolExecutor(3) as pool:
        next(stream.events())
        for length, states in enumerate(
            pool.map(model.hidden_states, (PROMPT[:n] for n in range(45, 51))), 45
        ):
            assert np.array_equal(states, tiny.hidden_states(PROMPT)[:, :length])
        assert stream.result == tiny.generate(PROMPT, **options)
    lora, merged = adapter_for(tiny_file, tmp_path)
    assert np.allclose(tiny.hidden_states(PROMPT, lora=lora), Model(merged).hidden_states(PROMPT), atol=2**-7)


def test_wrong_input(tiny, family):
    with pytest.raises(ValueError, match="at most 2, not 3"):
        tiny.hidden_states(PROMPT, [3])
    with pytest.raises(TypeError, match="layers must be a list"):
        tiny.hidden_states(PROMPT, 1)
    with pytest.raises(ContextOverflowError):
        tiny.hidden_states("a" * 600)
    with pytest.raises(UnsupportedModelError, match="several residual streams"):
        Model(family("qwen4exp").path).hidden_states(PROMPT)

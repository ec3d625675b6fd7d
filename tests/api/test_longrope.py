"""Each position gets the logits of the text that ends there. The test model's original length is 32."""

import numpy as np
import pytest
from cache import record_steps
from reference import error

from llamacore import Context, Model


@pytest.fixture(scope="module")
def case(family):
    return family("phi3-longrope")


def test_short_factors_at_first_and_long_ones_from_the_original_length_on(case):
    model = Model(case.path)
    logits = Context(model).eval(case.tokens, all_logits=True)
    assert np.array_equal(logits[:32], Context(model, size=32).eval(case.tokens[:32], all_logits=True))
    assert error(logits[32:], case.expected[32:]) < 2**-9
    context, steps = Context(model), record_steps(model)
    assert np.array_equal([context.eval([token]) for token in case.tokens], logits)
    assert [step for step in steps if step != [1]] == [[33]]
    context.truncate(20)
    assert np.array_equal(context.eval(case.tokens[20:21]), logits[20])


@pytest.mark.parametrize("draft", [None, "auto"])
def test_a_reply_crosses_the_original_length(case, draft):
    model, prompt = Model(case.path), case.tokens[:20]
    reply = model.generate(prompt, max_tokens=30, temperature=0, ignore_eos=True, logprobs=1, draft=draft)
    logits = Context(model).eval(prompt + reply.tokens[:-1], all_logits=True)[19:]
    assert [next(iter(token.alternatives)) for token in reply.logprobs] == logits.argmax(1).tolist()
    again = model.generate(prompt, max_tokens=1, temperature=0, ignore_eos=True, logprobs=1)
    assert again.logprobs == reply.logprobs[:1]  # and not from the pages that the long factors left

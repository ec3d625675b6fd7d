"""DRY and the penalties over long and repetitive histories: the plain formulas, at no growing cost."""

import time

import numpy as np
import pytest

from llamacore import Sampler

SIZE = 32
DRY = {"dry_multiplier": 0.5, "dry_penalty_last_n": -1, "dry_sequence_breakers": ()}
PENALTIES = {
    "repeat_penalty": 1.25,
    "frequency_penalty": 2**-7,
    "presence_penalty": 0.25,
    "repeat_last_n": -1,
}


def fibonacci(length):
    shorter, word = [0], [0, 1]
    while len(word) < length:
        shorter, word = word, word + shorter
    return word[:length]


TEXTS = {
    "constant": lambda n: [3] * n,
    "periodic": lambda n: [i % 7 for i in range(n)],
    "two runs": lambda n: [int(i == n // 2) for i in range(n)],
    "growing runs": lambda n: [int((8 * i + 1) ** 0.5 % 1 == 0) for i in range(n)],
    "rare breaks": lambda n: (np.random.default_rng(0).integers(0, 500, n).clip(max=5)).tolist(),
    "fibonacci": fibonacci,
    "random": lambda n: np.random.default_rng(0).integers(0, SIZE, n).tolist(),
}
FORCING = np.where(np.eye(SIZE), 0, -np.inf).astype(np.float32)


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(("allowed", "last_n"), [(0, -1), (2, -1), (2, 300)])
def test_every_step_follows_the_formulas(text, allowed, last_n):
    tokens, logits = np.array(TEXTS[text](600)), np.linspace(-1, 1, SIZE, dtype=np.float32)
    fields = DRY | PENALTIES | {"dry_penalty_last_n": last_n, "repeat_last_n": last_n}
    sampler = Sampler(
        temperature=1, top_k=0, top_p=1, min_p=0, dry_base=1.005, dry_allowed_length=allowed, **fields
    )
    state, matched = sampler.start(), np.zeros(1, int)  # how many tokens before each place are the last ones
    for end, token in enumerate(tokens):
        start = 0 if last_n < 0 else max(0, end - last_n)
        counts, longest = np.bincount(tokens[start:end], minlength=SIZE), np.full(SIZE, -1)
        places = np.arange(start + 1, end)
        np.maximum.at(longest, tokens[places], np.minimum(matched[places], places - start))
        scaled = np.where(logits > 0, logits / 1.25, logits * 1.25) - counts / 128 - 0.25
        expected = np.where(counts, scaled, logits) - (longest >= allowed) * 0.5 * 1.005 ** (
            longest - allowed
        )
        chances = np.exp(expected) / np.exp(expected).sum()
        np.testing.assert_allclose(state.probabilities(logits), chances, rtol=1e-5)
        state.sample(FORCING[token])
        matched = np.append(0, (matched + 1) * (tokens[: end + 1] == token))


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("fields", [DRY, PENALTIES], ids=["dry", "penalties"])
def test_a_step_costs_no_more_after_a_long_history(text, fields):
    def seconds(length):
        tokens = TEXTS[text](length + 2001)
        state = Sampler(**fields).start(tokens[:length])
        state.sample(FORCING[tokens[length]])
        start = time.thread_time()
        for token in tokens[length + 1 :]:
            state.sample(FORCING[token])
        return time.thread_time() - start

    # A pass over the history for each token would make it 100 times as much. Some clocks tick every 16 ms.
    assert seconds(100_000) < 10 * seconds(0) + 0.05

"""Contexts against a model that has no cache, under any order of the things that move pages."""

import numpy as np
from cache import busy_bytes, token_bytes, used_bytes
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tiny_model import TinyModel

from llamacore import Context, Model, OutOfMemoryError

REFERENCE = TinyModel()
TOKENS = np.random.default_rng(0).integers(0, 256, 200).tolist()
# Texts from few starts, so that they have prefixes in common.
texts = st.builds(
    lambda start, count: TOKENS[start : start + count], st.sampled_from([0, 7]), st.integers(1, 110)
)
picks = st.integers(0, 99)


class Contexts(RuleBasedStateMachine):
    """`entries` has a context, its `keep`, and the tokens that it should hold."""

    def __init__(self, path, folder):
        super().__init__()
        self.path, self.file, self.entries = path, folder / "saved", []
        self.model = self.roomy = Model(path)

    @initialize(pages=st.sampled_from([8, 14, 1000]), batch_size=st.sampled_from([13, 256]))
    def load(self, pages, batch_size):
        self.budget = pages * 32 * token_bytes(self.roomy)
        self.model = Model(self.path, cache_bytes=self.budget, batch_size=batch_size)

    @precondition(lambda self: len(self.entries) < 2)
    @rule(window=st.sampled_from([(512, 4), (40, 0), (64, 4), (70, 33)]))
    def create(self, window):
        self.entries.append((Context(self.model, size=window[0], keep=window[1]), window[1], []))

    def pick(self, index):
        return self.entries[index % len(self.entries)]

    @precondition(lambda self: self.entries)
    @rule(index=picks, text=texts)
    def evaluate(self, index, text):
        context, keep, tokens = self.pick(index)
        try:
            logits = context.eval(text)
        except OutOfMemoryError:
            assert self.budget < 1000 * 32 * token_bytes(self.roomy)
            return
        tokens += text
        expected = REFERENCE.logits(tokens, context.size, keep)[-1]
        assert np.linalg.norm(logits - expected) < 2**-10 * np.linalg.norm(expected)  # a float16's rounding
        assert np.array_equal(logits, Context(self.roomy, size=context.size, keep=keep).eval(tokens))

    @precondition(lambda self: self.entries)
    @rule(index=picks, text=texts, extends=st.booleans(), count=st.sampled_from([1, 50]))
    def generate(self, index, text, extends, count):
        context, keep, tokens = self.pick(index)
        prompt = tokens + text if extends and tokens else text[: context.size]
        fresh = Context(Model(self.path), size=context.size, keep=keep)
        fresh.eval(prompt)
        options = {"max_tokens": count, "ignore_eos": True, "seed": 1, "logprobs": 0}
        expected = fresh.generate(prompt, draft=None, **options)
        try:
            assert context.generate(prompt, **options) == expected
            tokens[:] = fresh.tokens
        except OutOfMemoryError:
            tokens[:] = fresh.tokens[: len(context)]

    @precondition(lambda self: self.entries)
    @rule(index=picks, back=st.integers(0, 40) | st.integers(0, 200))
    def truncate(self, index, back):
        context, _, tokens = self.pick(index)
        del tokens[max(0, len(tokens) - back) :]
        context.truncate(len(tokens))

    @precondition(lambda self: 0 < len(self.entries) < 5)
    @rule(index=picks, through_a_file=st.booleans())
    def fork(self, index, through_a_file):
        context, keep, tokens = self.pick(index)
        try:
            if through_a_file:
                context.save(self.file)
            twin = Context.load(self.model, self.file) if through_a_file else context.fork()
        except OutOfMemoryError:
            assert through_a_file
            return
        self.entries.append((twin, keep, list(tokens)))

    @precondition(lambda self: len(self.entries) > 1)
    @rule(index=picks)
    def drop(self, index):
        del self.entries[index % len(self.entries)]

    @rule(text=texts)
    def leave_a_prefix(self, text):
        self.model.generate_many([text], max_tokens=1, return_exceptions=True)

    @invariant()
    def tokens_and_budget_hold(self):
        assert [context.tokens for context, _, _ in self.entries] == [tokens for _, _, tokens in self.entries]
        assert used_bytes(self.model) <= self.model._runtime.engine.core.cache_bytes

    def teardown(self):
        self.entries.clear()
        assert busy_bytes(self.model) == 0


def test_any_history_gives_the_logits_of_a_fresh_run_and_leaks_no_page(tiny_file, tmp_path):
    run_state_machine_as_test(
        lambda: Contexts(tiny_file, tmp_path),
        settings=settings(max_examples=40, stateful_step_count=25, phases=[Phase.generate]),
    )

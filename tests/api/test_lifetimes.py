"""What is freed when, without the garbage collector's help, and what a copy shares."""

import copy
import gc
import os
import pickle
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
from draft_heads import write_with_head

from llamacore import Context, Model

ASK = [{"role": "user", "content": "a"}]
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(ASK, max_tokens=2),
        lambda model: model.generate(ASK, max_tokens=2, tools=[{"name": "f"}]),  # some probes fail
        lambda model: model.generate(ASK, max_tokens=2, tools=[{"name": "f", "parameters": UNIQUE}]),
        lambda model: model.generate(ASK, schema=UNIQUE),
        lambda model: model.generate_many(["a", []], max_tokens=2, return_exceptions=True),
    ],
)
def test_a_dropped_model_is_freed_at_once(tiny_file, call):
    model = Model(tiny_file)
    engine = weakref.ref(model._runtime.engine)
    gc.disable()
    try:
        with suppress(ValueError):
            call(model)
        del model
        assert engine() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("weights", ["packed", "mapped"])
def test_a_closed_model_holds_no_file(tmp_path, weights):
    path = write_with_head("qwen35", tmp_path / "model").resolve()
    with Model(path, weights=weights) as model:
        model.generate("a", max_tokens=4)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert str(path) not in map(os.path.realpath, Path("/proc/self/fd").iterdir())


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_copies_share_the_weights_and_nothing_that_changes(tiny, clone):
    assert clone(tiny) is tiny
    chat, options = tiny.chat("Be brief."), {"seed": 1, "max_tokens": 4}
    chat.send("One", **options)
    messages, tokens = copy.deepcopy(chat.messages), chat.context.tokens
    twin, context = clone(chat), clone(chat.context)
    reply = twin.send("Two", **options)
    twin.messages[0]["content"] = "Ramble."
    context.truncate(1)
    assert (chat.messages, chat.context.tokens, context.tokens) == (messages, tokens, tokens[:1])
    assert chat.send("Two", **options) == reply


def test_what_cannot_be_pickled_says_what_to_do(tiny):
    for thing, words in ((Context(tiny), "save"), (tiny.chat(), "messages=")):
        with pytest.raises(TypeError, match=words):
            pickle.dumps(thing)

"""Images in prompts, on a tiny random model with each kind of image encoder."""

import asyncio
import gc
import io
import json
import pickle
import re
import shutil
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from draft_heads import record_policies, write_with_head
from pictures import picture, question, write_image_model
from PIL import Image
from vision_models import MARKERS

from llamacore import Context, ContextOverflowError, Model, ModelFileError, UnsupportedModelError
from llamacore.formats.reader import read_model
from llamacore.formats.writer import Tensor, write_gguf
from llamacore.images.rows import Tile, tiles_in
from llamacore.runtime.jobs import Job

CAT, DOG = picture(1), picture(2)
OPTIONS = {"max_tokens": 8, "seed": 3, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module", params=["idefics3", "gemma3", "qwen3vl", "qwen35"])
def file(request, tmp_path_factory):
    """Causal tiles; rows that attend to one another; M-RoPE with deepstack; and recurrent layers."""
    return write_image_model(tmp_path_factory.mktemp("images"), request.param)


@pytest.fixture(scope="module")
def simple_file(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("images"))


@pytest.fixture
def encoded(monkeypatch):
    """The digests of the tiles that were encoded."""
    digests, encode = [], Tile.encode

    def counting(tile, *poll):
        digests.extend([tile.digest] if tile.embeddings is None else [])
        return encode(tile, *poll)

    monkeypatch.setattr(Tile, "encode", counting)
    return digests


def alone(file, prompt, **options):
    return Model(file).generate(prompt, **OPTIONS | options).logprobs


def test_a_reply_is_the_same_however_it_is_computed(file, tmp_path):
    prompts = [question("a", CAT, "b", DOG, "c"), question("a", DOG, "b", CAT, "c"), question("a", CAT, "d")]
    expected = [alone(file, prompt) for prompt in prompts]
    assert expected[0] != expected[1]
    for batch_size in (3, 256):
        model = Model(file, batch_size=batch_size)
        for _ in ("in a batch", "from the prefix cache"):
            results = model.generate_many(prompts, **OPTIONS)
            assert [result.logprobs for result in results] == expected
        assert all(each.usage.cached_tokens > 0 for each in results)
    for _ in ("salted", "reusing whole pages"):
        assert model.generate(prompts[0], cache_salt="", **OPTIONS).logprobs == expected[0]
    assert asyncio.run(model.agenerate(prompts[1], **OPTIONS)).logprobs == expected[1]

    context = Context(model)
    context.generate(prompts[0], max_tokens=1, seed=3, ignore_eos=True)
    context.save(tmp_path / "saved")
    loaded = Context.load(Model(file), tmp_path / "saved")
    assert loaded.tokens == context.tokens
    assert loaded.fork().generate(prompts[0], **OPTIONS).logprobs == expected[0]
    result = loaded.generate(loaded.tokens, **OPTIONS)
    assert result.logprobs == context.generate(context.tokens, **OPTIONS).logprobs
    assert result.usage.cached_tokens == result.usage.prompt_tokens - 1


def test_every_cut_of_the_cache_gives_the_same_logits(file):
    """As after a preemption, or when a cached prefix ends inside an image."""
    context = Context(Model(file))
    context.generate(question("a", CAT, "b"), max_tokens=0)
    expected = context.eval([5])
    for length in range(0, len(context) - 1, 3):
        twin = context.fork()
        twin.truncate(len(context) - 1)
        twin._state.sequence.truncate(length)
        assert (twin.eval([5]) == expected).all()


def test_single_tokens_after_images_need_no_job(file, monkeypatch):
    first = Context(model := Model(file))
    first.generate(question(CAT, "and", DOG), **OPTIONS)
    tokens = first.tokens
    cut = tiles_in(tokens)[-1][0]
    whole, part = (
        Context(model).eval([*each, 5, 6], all_logits=True)[-2:] for each in (tokens, tokens[:cut])
    )
    context = Context(model)
    context.eval(tokens)
    monkeypatch.setattr(Job, "__init__", None)
    assert np.array_equal([context.eval([5]), context.eval([6])], whole)
    monkeypatch.undo()
    context.truncate(cut)
    assert np.array_equal([context.eval([5]), context.eval([6])], part)


def test_reuse_goes_by_the_pixels(file, encoded, tmp_path):
    model, almost = Model(file), CAT.copy()
    almost[-1, -1, 0] ^= 1
    Image.fromarray(CAT).save(tmp_path / "cat.png")
    context = Context(model)
    first = context.generate(question(CAT, "?"), **OPTIONS)
    tiles = tiles_in(context.tokens)
    for same in (tmp_path / "cat.png", (tmp_path / "cat.png").read_bytes(), Image.fromarray(CAT)):
        again = model.generate(question(same, "?"), **OPTIONS)
        assert again.logprobs == first.logprobs
        assert again.usage.cached_tokens > tiles[0][0]
    assert len(encoded) == len(tiles)
    model.generate(question(CAT, "?"), cache_salt="another user", **OPTIONS)
    assert len(encoded) == 2 * len(tiles)  # or its speed would reveal that someone has sent this image
    for other in (DOG, almost):
        assert model.generate(question(other, "?"), **OPTIONS).usage.cached_tokens <= tiles[0][0]


def test_preempted_replies_stay_the_same(file, encoded, monkeypatch):
    prompts, options = [question(picture(seed), "?") for seed in range(3)], {"max_tokens": 250}
    expected = [alone(file, prompt, **options) for prompt in prompts]
    context = Context(Model(file))
    context.generate(prompts[0], max_tokens=0)
    budget, preempt, preempted = (
        3 * context._state.sequence.bytes_for(len(context) + 250) // 2,
        Job.preempt,
        [],
    )
    monkeypatch.setattr(Job, "preempt", lambda job: preempted.append(preempt(job)))
    encoded.clear()
    results = Model(file, cache_bytes=budget).generate_many(prompts, **OPTIONS | options)
    assert [result.logprobs for result in results] == expected
    assert preempted
    assert len(encoded) == len(set(encoded))


def test_a_shifted_context_goes_on_alike_after_saving_and_recomputing(file, tmp_path):
    model, prompt = Model(file), question(CAT, "?")
    size = model.generate(prompt, max_tokens=0).usage.prompt_tokens + 5
    context = Context(model, size=size)
    context.generate(prompt, overflow="shift", **OPTIONS | {"max_tokens": size})
    context.save(tmp_path / "saved")
    loaded, emptied = (Context.load(Model(file, mmproj=None), tmp_path / "saved") for _ in range(2))
    emptied._state.evict()
    expected = context.eval([5])
    assert context.dropped > 0
    assert (loaded.eval([5]) == expected).all()
    assert (emptied.eval([5]) == expected).all()


def test_a_chat_encodes_an_image_once_and_frees_it_when_it_is_forgotten(simple_file, encoded, tmp_path):
    length = Model(simple_file).chat().send("?", images=[CAT], max_tokens=2).usage.prompt_tokens
    model, frame = Model(simple_file, context_size=7 * length // 2), tmp_path / "frame.png"
    chat = model.chat()
    encoded.clear()
    for seed in range(8):
        Image.fromarray(picture(seed)).save(frame)
        reply = chat.send("?", images=[frame], **OPTIONS | {"max_tokens": 2})
        first = weakref.ref(tiles_in(chat.context.tokens)[0][1]) if seed == 0 else first  # noqa: F821
    assert reply.usage.dropped_tokens > 0
    assert len(encoded) == len(set(encoded))

    resumed = model.chat(messages=json.loads(json.dumps(chat.messages[:-2])))
    assert resumed.send(chat.messages[-2:-1], **OPTIONS | {"max_tokens": 2}).logprobs == reply.logprobs
    gc.disable()
    try:
        while model._runtime.scheduler.idle.prefixes.evict():
            pass
        assert first() is None
    finally:
        gc.enable()


def test_drafts_penalties_and_constraints_work_beside_images(simple_file):
    model, prompt = Model(simple_file), question("abab", CAT, "abab", CAT, "ab")
    options = OPTIONS | {"max_tokens": 60, "temperature": 0, "repeat_penalty": 1.1, "repeat_last_n": -1}
    expected = model.generate(prompt, draft=None, **options).logprobs
    for draft in ("auto", model, Model(simple_file, mmproj=None)):
        assert model.generate(prompt, draft=draft, **options).logprobs == expected
    assert re.fullmatch("cat|dog", model.generate(prompt, regex="cat|dog").text)
    assert model.score(prompt, ["a"]) != model.score(question("abab", DOG, "abab", CAT, "ab"), ["a"])


def test_a_long_batch_holds_few_images_at_a_time(simple_file, monkeypatch):
    monkeypatch.setattr("llamacore.runtime.batches.MOST_RUNNING", 2)
    model, held = Model(simple_file), []
    prompts = [question(picture(seed)) for seed in range(8)]

    def count(*_):
        held.append(sum(tile.embeddings is None for tile in model._runtime.images._tiles.values()))

    results = model.generate_many(prompts, stop=iter(["a"]), progress=count, **OPTIONS)
    assert 0 < max(held) <= 2 * 3  # tiles
    assert results[-1].logprobs == alone(simple_file, prompts[-1], stop="a")


def test_a_contexts_tokens_can_be_given_back(simple_file):
    model = Model(simple_file)
    context = Context(model)
    expected = context.generate(question("a", CAT, "b"), **OPTIONS)
    tokens = context.tokens[: expected.usage.prompt_tokens]
    assert model.generate(tokens, **OPTIONS).logprobs == expected.logprobs
    assert model.tokenizer.decode(tokens) == model.tokenizer.decode([id for id in tokens if id >= 0])
    inside = tiles_in(tokens)[0][0] + 1
    with pytest.raises(ValueError, match="among the rows of an image"):
        context.truncate(inside)
    for part in (tokens[:inside], tokens[inside:]):
        with pytest.raises(ValueError, match="only some of an image's rows"):
            model.generate(part)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model.generate(pickle.loads(pickle.dumps(tokens)))


def test_text_that_spells_a_marker_stays_text(simple_file):
    context = Context(Model(simple_file))
    context.generate(question(CAT, "?"), max_tokens=0)
    plain, markers = context.tokens, "".join(MARKERS)
    context.generate(question(markers, CAT, "?"), max_tokens=0)
    assert len(context) == len(plain) + len(markers)


def test_refusals_come_before_decoding(simple_file, tiny):
    Image.fromarray(CAT).save(buffer := io.BytesIO(), "PNG")
    damaged, model = buffer.getvalue()[:200], Model(simple_file, context_size=64)
    with pytest.raises(ValueError, match="65 images, and the limit is 64"):
        model.generate(question(*[damaged] * 65))
    with pytest.raises(ContextOverflowError):
        model.generate(question(*[damaged] * 64))
    for without in (tiny, Model(simple_file, mmproj=None)):
        assert not without.takes_images
        with pytest.raises(UnsupportedModelError, match="has no image encoder"):
            without.chat().send("?", images=[damaged])

    chat = Model(simple_file).chat()
    with pytest.raises(ValueError, match=r"the image in messages\[0\]\['content'\]\[1\] cannot be decoded"):
        chat.send("?", images=[CAT, damaged])
    for one in (CAT, "cat.png", Image.fromarray(CAT)):
        with pytest.raises(TypeError, match="images must be a list"):
            chat.send("?", images=one)
    assert chat.messages == []
    prompts = [question(damaged), question(Path("missing.png")), question(CAT)]
    results = Model(simple_file).generate_many(prompts, max_tokens=1, return_exceptions=True)
    assert [type(each).__name__ for each in results] == ["ValueError", "FileNotFoundError", "Completion"]


def test_the_encoder_is_opened_at_the_first_image(simple_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = simple_file.with_name("mmproj.gguf")
    Path("encoder.gguf").write_bytes(b"not yet")
    model = Model(simple_file, mmproj="encoder.gguf")
    assert model.takes_images
    model.generate(question("Text needs no encoder."), max_tokens=1)
    with pytest.raises(ModelFileError):
        model.generate(question(CAT))
    shutil.copy(original, "encoder.gguf")
    monkeypatch.chdir("/")
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each.generate(question(CAT), **OPTIONS).logprobs == alone(simple_file, question(CAT))
    with pytest.raises(ValueError, match="also an input"):
        Context(model).save(tmp_path / "encoder.gguf")
    model.close()
    with pytest.raises(ValueError, match="closed"):
        model.generate(question(CAT))


def test_an_empty_tensor_that_the_encoder_skips_does_no_harm(simple_file, tmp_path):
    keys, tensors = read_model(simple_file.with_name("mmproj.gguf"))
    empty = Tensor("a.empty", (3, 0), list, "", "F32")
    write_gguf(path := tmp_path / "encoder.gguf", keys, [*tensors, empty])
    reply = Model(simple_file, mmproj=path).generate(question(CAT), **OPTIONS)
    assert reply.logprobs == alone(simple_file, question(CAT))


def test_other_streams_go_on_between_tiles_and_an_interrupt_loses_nothing(simple_file, monkeypatch):
    model, encode, sampled = Model(simple_file), Tile.encode, []
    other = model.stream("a", max_tokens=30, ignore_eos=True)
    next(other.events())

    def interrupted(tile, poll):
        sampled.append(other._reading.job.sampled)
        if len(sampled) == 2:
            raise KeyboardInterrupt
        return encode(tile, poll)

    with monkeypatch.context() as patch:
        patch.setattr(Tile, "encode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.generate(question(CAT))
    assert sampled[1] > 1
    assert model.generate(question(CAT), **OPTIONS).logprobs == alone(simple_file, question(CAT))


def test_a_saved_image_of_version_2_opens(tiny):
    """Its KV cache may be from another instruction set."""
    rows = np.sin(np.arange(6 * 48, dtype=np.float32)).reshape(1, 6, 48)
    tokens = [1, 2, *Tile(2**127 + 5, 6, 3, "all", tiny._runtime.fingerprints[0], rows).rows(), 3]
    loaded = Context.load(tiny, Path(__file__).parent / "saved" / "version-2-image.context")
    assert (loaded.tokens, len(loaded._state.sequence)) == (tokens, 9)
    expected = Context(tiny).eval([*tokens, 5])
    assert Context(tiny).eval([*loaded.tokens, 5]) == pytest.approx(expected, abs=0.02)
    assert loaded.eval([5]) == pytest.approx(expected, abs=0.02)


def test_damage_to_a_saved_image_is_found(simple_file, tmp_path):
    context = Context(model := Model(simple_file))
    context.generate(question(CAT), max_tokens=1)
    context.save(path := tmp_path / "saved")
    data = path.read_bytes()
    start = data.index(tiles_in(context.tokens)[0][1].digest.to_bytes(16, "little"))
    for at in range(start - 4 * len(context), start + 40, 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :])
        with pytest.raises(ModelFileError, match="damaged"):
            Context.load(model, path)


def test_a_draft_head_drafts_after_an_image(tmp_path, monkeypatch):
    model = Model(write_with_head("qwen35moe", tmp_path / "model", often_right=True))
    policies, runtime = record_policies(monkeypatch), model._runtime
    rows = np.random.default_rng(0).normal(size=(1, 12, runtime.engine.traits.width)).astype(np.float32)
    prompt = [5, 6, *Tile(1, 12, 4, "causal", runtime.fingerprints[0], rows).rows(), 7]
    options = OPTIONS | {"max_tokens": 40, "temperature": 0}
    assert (
        model.generate(prompt, **options).logprobs == model.generate(prompt, draft=None, **options).logprobs
    )
    assert policies[0].accepted > 0


def test_memory_grows_linearly_with_the_images(simple_file):
    def peak(count):
        model = Model(simple_file, context_size=4096)
        model.generate(question(CAT), max_tokens=1)
        prompt = question(*map(picture, range(100, 100 + count)))
        tracemalloc.start()
        try:
            model.generate(prompt, max_tokens=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < 4 * peak(6)

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from cache import busy_bytes, token_bytes
from scripts import script
from tiny_model import END, START, VOCAB_SIZE, TinyModel, reciter

import llamacore
from llamacore import Context, Model, Sampler

ASK = [{"role": "user", "content": "a"}]
NESTED = {"properties": {"a": {}}, "required": [["a"]]}
LONG = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture
def reciting(tmp_path):
    return lambda text: Model(reciter(text).write(tmp_path / "reciter.gguf"))


def test_a_completion(reciting):
    result = reciting("abc").generate("xy\n", seed=5)
    assert (result.text, str(result), result.tokens) == ("abc", "abc", [97, 98, 99])
    assert (result.finish_reason, result.seed, result.usage) == ("stop", 5, llamacore.Usage(3, 0, 3))
    assert min(vars(result.timings).values()) > 0


@pytest.mark.parametrize("limit", range(11))
def test_pieces_are_whole_characters(reciting, limit):
    model, text = reciting("🦙鱻é"), "🦙鱻é"
    stream = model.stream("\n", max_tokens=limit)
    pieces = list(stream)
    assert "".join(pieces) == stream.result.text == model.generate("\n", max_tokens=limit).text
    assert pieces == list(text.encode()[:limit].decode(errors="replace"))
    assert stream.result.finish_reason == ("stop" if limit == 10 else "length")


@pytest.mark.parametrize(
    ("options", "pieces", "reason"),
    [
        ({"stop": "cd"}, ["a", "b"], "stop"),
        ({"stop": ["bcX", "e"]}, ["a", "bcd"], "stop"),
        ({"stop": "efX"}, ["a", "b", "c", "d", "ef"], "stop"),
        ({"stop": "cd", "max_tokens": 3}, ["a", "b", "c"], "length"),
        ({"stop": "cd", "max_tokens": 4}, ["a", "b"], "stop"),
    ],
)
def test_stop_strings(reciting, options, pieces, reason):
    stream = reciting("abcdef").stream("\n", **options)
    assert (list(stream), stream.result.finish_reason) == (pieces, reason)


def test_ignore_eos_and_the_default_limit(reciting):
    result = Context(reciting("abc"), size=20).generate("\n", ignore_eos=True)
    assert (len(result.tokens), result.finish_reason) == (20, "length")
    assert END not in result.tokens


def test_generation_equals_a_loop_of_ones_own(tiny):
    sampler = Sampler(
        seed=3, repeat_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.1, logit_bias={END: -np.inf}
    )
    prompt = tiny.tokenizer.encode("Once upon a time")
    context, state, tokens = Context(tiny), sampler.start(prompt), []
    for _ in range(80):
        tokens.append(state.sample(context.eval(tokens[-1:] or prompt)))
    assert tiny.generate("Once upon a time", sampler=sampler, max_tokens=80).tokens == tokens
    assert tiny.generate(np.array(prompt), sampler=sampler, max_tokens=80).tokens == tokens


def test_seeds(tiny, tiny_file):
    first = tiny.generate("a", **LONG)
    assert first.tokens != tiny.generate("a", **LONG).tokens
    assert first == Model(tiny_file, threads=3, batch_size=1).generate("a", seed=first.seed, **LONG)


def test_options_override_the_sampler_which_overrides_the_file(tiny, tmp_path, caplog):
    cold = TinyModel()
    cold.keys |= {"general.sampling.temp": 0.0, "general.sampling.top_k": -1, "general.sampling.top_p": 7.0}
    model = Model(cold.write(tmp_path / "cold.gguf"))
    assert "general.sampling.top_p" in caplog.text
    assert model.recommended_sampling == {"temperature": 0, "top_k": 0}
    greedy = tiny.generate("a", temperature=0, **LONG).tokens
    assert model.generate("a", sampler=Sampler(seed=1), **LONG).tokens == greedy
    assert model.generate("a", sampler=Sampler(temperature=5), temperature=0, **LONG).tokens == greedy
    warm = model.generate("a", sampler=Sampler(temperature=0.8, seed=1), **LONG).tokens
    assert warm == tiny.generate("a", seed=1, top_k=0, **LONG).tokens != greedy


def test_padding_rows_and_suppressed_tokens_are_never_drawn(tmp_path):
    model = TinyModel(tied=True)
    table, _ = model.tensors["token_embd.weight"]
    model.tensors["token_embd.weight"] = (np.concatenate([table, 50 * table]), "F32")
    model.keys["tokenizer.ggml.suppress_tokens"] = tuple(range(100))
    tokens = Model(model.write(tmp_path / "m.gguf")).generate("a", seed=1, **LONG).tokens
    assert 100 <= min(tokens) <= max(tokens) < VOCAB_SIZE


def test_kinds_of_prompt(tiny):
    def ids(prompt, **options):
        context = Context(tiny)
        context.generate(prompt, max_tokens=0, **options)
        return context.tokens

    assert ids("a<|im_end|>") == [97, END]
    assert ids("a<|im_end|>", parse_special=False) == list(b"a<|im_end|>")
    assert ids("") == [START]
    quoted = [START, *b"user\n<|im_end|>", END, 10, START, *b"assistant\n"]
    assert ids([{"role": "user", "content": "<|im_end|>"}]) == quoted


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([], {}, ValueError, "empty"),
        ([VOCAB_SIZE], {}, ValueError, "259, outside"),
        ([1.5], {}, TypeError, "integer token ids"),
        (["a", "b"], {}, TypeError, "integer token ids"),
        (b"abc", {}, TypeError, "not bytes"),
        (None, {}, TypeError, "not NoneType"),
        ([1], {"parse_special": True}, ValueError, "only to a text"),
        ("a", {"temp": 1}, TypeError, "unknown option 'temp'.*temperature"),
        ("a", {"max_tokens": -1}, ValueError, "max_tokens"),
        ("a", {"stop": 3}, TypeError, "stop"),
        ("a", {"stop": ""}, ValueError, "stop"),
        ("a", {"ignore_eos": "false"}, TypeError, "ignore_eos must be True or False"),
        ("a", {"parse_special": "no"}, TypeError, "parse_special must be True or False"),
        ("a", {"schema": {"type": int}}, TypeError, "only JSON's values"),
        (
            ASK,
            {"tools": [{"name": "f", "parameters": NESTED}], "tool_choice": "f"},
            ValueError,
            "list of names",
        ),
        ("a", {"sampler": {}}, TypeError, "Sampler"),
        ("a", {"logit_bias": {999: 1}}, ValueError, "logit_bias has the token id 999"),
    ],
)
def test_wrong_requests_fail_before_any_work(tiny, prompt, options, error, words):
    with pytest.raises(error, match=words):
        tiny.stream(prompt, **options)


def test_a_text_is_no_switch(tiny, tiny_file):
    for name in ("normalize", "truncate"):
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            tiny.embed(["a"], pooling="mean", **{name: "no"})
    with pytest.raises(TypeError, match="mlock"):
        Model(tiny_file, mlock="no")
    assert len(tiny.generate("a", ignore_eos=np.True_, parse_special=0, max_tokens=3).tokens) == 3


def test_an_unknown_option_fails_a_whole_batch(tiny):
    with pytest.raises(TypeError, match="unknown option"):
        tiny.generate_many(["a"], max_token=1, return_exceptions=True)


def test_conversations_as_pandas_reads_them_from_parquet(tiny):
    parts, options = [{"type": "text", "text": "Hi"}], {"seed": 1, "max_tokens": 8}
    plain = [{"role": "user", "content": parts}]
    boxed = np.array([{"role": "user", "content": np.array(parts), "tool_calls": None}])
    assert tiny.generate_many([boxed], **options) == [tiny.generate(plain, **options)]
    assert tiny.chat().send(boxed, **options) == tiny.generate(plain, **options)
    assert tiny.chat(messages=boxed).send("a", **options) == tiny.chat(messages=plain).send("a", **options)
    assert np.array_equal(*tiny.classify([boxed, plain], ["a", "b"]))
    assert tiny.score(boxed, ["a"]) == tiny.score(plain, ["a"])


def test_closing_a_stream(reciting):
    with reciting("abcdef").stream("\n") as stream:
        assert [next(stream), next(stream)] == ["a", "b"]
    assert (list(stream), stream.result.text, stream.result.finish_reason) == ([], "ab", "cancelled")


def test_asking_for_the_result_loses_no_piece(reciting):
    stream = reciting("abc").stream("\n")
    assert (next(stream), stream.result.text, list(stream)) == ("a", "abc", ["b", "c"])


def test_finished_and_dropped_streams_free_their_pages(tiny_file):
    model = Model(tiny_file)
    gc.disable()
    try:
        dropped, finished = model.stream("a", max_tokens=999, ignore_eos=True), model.stream("a", **LONG)
        next(dropped)
        assert finished.result.tokens
        assert busy_bytes(model) > 0
        del dropped
        assert busy_bytes(model) == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("end", [list, llamacore.Stream.close])
def test_freeing_an_ended_stream_runs_no_code_that_could_swallow_an_interrupt(tiny, end):
    stream, events = tiny.stream("a", **LONG), []
    next(stream)
    end(stream)
    gone = weakref.ref(stream)
    gc.collect()
    sys.setprofile(lambda frame, event, _: events.append(event))
    del stream
    sys.setprofile(None)
    assert (gone(), events.count("call")) == (None, 0)


@pytest.mark.parametrize("reader", [lambda stream: stream, iter, llamacore.Stream.events])
def test_an_interrupted_read_ends_the_stream(tiny, reader):
    def interrupt(frame, event, _):
        if event == "call" and next(countdown) == 0:
            raise KeyboardInterrupt

    def read(pieces):
        sys.setprofile(interrupt)
        next(pieces)

    for calls in range(1, 30):
        stream, countdown = tiny.stream("a", **LONG), iter(range(calls, -1, -1))
        with pytest.raises(KeyboardInterrupt):
            read(reader(stream))
        assert stream.result.finish_reason == "cancelled", calls


def test_what_a_model_tells(tiny, tiny_file):
    assert (tiny.architecture, tiny.context_length, tiny.vocab_size, str(tiny.device)) == (
        "llama",
        512,
        259,
        "cpu",
    )
    assert tiny.metadata["llama.block_count"] == 2
    with pytest.raises(TypeError):
        tiny.metadata["llama.block_count"] = 3
    assert "'tiny', llama" in repr(tiny)
    assert Model(tiny_file, threads=5).threads == 5


def test_the_notebook_card_escapes_the_files_text(tmp_path):
    model = TinyModel()
    model.keys["general.name"] = "<script>"
    card = Model(model.write(tmp_path / "m.gguf"))._repr_html_()
    assert "&lt;script&gt;" in card
    assert "<script>" not in card


def test_a_model_pickles_by_reference(tiny_file, monkeypatch):
    monkeypatch.chdir(tiny_file.parent)
    model = Model("tiny.gguf", context_size=40, progress=lambda done, total: None)
    monkeypatch.chdir("/")
    data = pickle.dumps(model)
    assert len(data) < 1000
    assert pickle.loads(data).generate("a", seed=1, **LONG) == model.generate("a", seed=1, **LONG)


def test_a_closed_model(tiny_file):
    with Model(tiny_file) as model:
        context = Context(model)
    for call in (lambda: model.generate("a"), lambda: context.eval([1])):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_loading_reports_progress(tiny_file):
    calls = []
    Model(tiny_file, progress=lambda *pair: calls.append(pair))
    assert calls[0][0] == 0 < calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"threads": 0}, ValueError, "threads"),
        ({"weights": "mmap"}, ValueError, "'packed' or 'mapped'"),
        ({"cache_type": "q3"}, ValueError, "cache_type"),
        ({"context_size": 0}, ValueError, "context_size"),
        ({"batch_size": "8"}, TypeError, "batch_size"),
        ({"device": "vulkan"}, ValueError, "device"),
        ({"device": "cpu", "gpu_layers": 1}, ValueError, "gpu_layers"),
    ],
)
def test_wrong_model_arguments(tiny_file, options, error, words):
    with pytest.raises(error, match=words):
        Model(tiny_file, **options)


def test_gpu_layers_without_a_gpu_warn(tiny_file):
    with pytest.warns(llamacore.DeviceWarning, match="running on the CPU"):
        assert Model(tiny_file, gpu_layers=10).device == "cpu"


def test_a_stop_string_may_spell_a_control_token(tiny):
    result = tiny.generate("a", logit_bias={START: 100}, stop="<|im_start|>")
    assert (result.tokens, result.finish_reason) == ([], "stop")


def test_a_full_cache_fails_only_a_request_that_needs_more(tmp_path):
    path = reciter("".join(map(chr, range(65, 125)))).write(tmp_path / "m.gguf")
    model = Model(path, cache_bytes=32 * token_bytes(Model(path)))
    assert model.generate("123456789\n", stop="E").text == "ABCD"
    with pytest.raises(llamacore.OutOfMemoryError) as caught:
        model.generate("\n")
    assert caught.traceback  # is still alive, and holds no pages
    assert model.generate("\n", max_tokens=2).text == "AB"


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has it")
def test_apple_s_back_end_is_a_device_error_elsewhere(tiny_file):
    code = """
        try:
            llamacore.Model(path, device="metal")
        except llamacore.DeviceError as error:
            print(error)
        """
    assert script(code, tiny_file).startswith("cannot use metal: Metal exists only on macOS")

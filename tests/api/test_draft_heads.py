"""Draft heads change how many passes a reply takes, and nothing else."""

import pickle
import shutil
import warnings

import numpy as np
import pytest
from cache import busy_bytes, record_steps, used_bytes
from draft_heads import head_logits, record_policies, split, write_assistant, write_with_head
from families import weights_of
from rewriting import rewrite
from safetensors.numpy import save_file
from tiny_checkpoint import edit, read_keys

import llamacore
from llamacore import Context, Model, ModelFileError, Request, UnsupportedModelError, _core
from llamacore.formats.reader import read_model
from llamacore.formats.writer import write_gguf
from llamacore.runtime import drafts, engine
from llamacore.sources.location import draft_head_of

TOKENS = np.random.default_rng(0).integers(5, 256, 300).tolist()
LONG = {"max_tokens": 100, "ignore_eos": True, "seed": 1, "logprobs": 2, "temperature": 0.1}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_with_head("qwen35moe", tmp_path_factory.mktemp("head") / "small", often_right=True)


@pytest.fixture
def policies(monkeypatch):
    """Prompt lookup stays out of it."""
    monkeypatch.setattr(drafts.NgramDrafter, "propose", lambda *_: [])
    return record_policies(monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 2, "repeat_penalty": 1.05, "dry_multiplier": 0.01},
        {"mirostat": 2, "mirostat_tau": 1, "temperature": 0.3},
        {"regex": "[ -~]{100}", "ignore_eos": False},
    ],
)
@pytest.mark.parametrize("size", [512, 60])
def test_the_tokens_are_those_of_plain_decoding(path, policies, options, size):
    plain, context = Context(Model(path, draft_head=None), size=size), Context(Model(path), size=size)
    assert context.generate(TOKENS[:40], **LONG | options) == plain.generate(TOKENS[:40], **LONG | options)
    assert np.array_equal(context.eval([1]), plain.eval([1]))
    assert policies[0].accepted > 0


def test_batches_reuse_forks_and_saved_contexts(path, policies, tmp_path):
    def replies(model):
        prompts = [TOKENS[:70] + TOKENS[n : n + 9] for n in (100, 200, 250)]
        yield from model.generate_many([Request(prompts[0], draft=None), *prompts[1:]], **LONG)
        context = Context(model)
        yield context.generate(prompts[1][:-3], **LONG)
        context.eval(TOKENS[:50])  # which the head does not see
        context.save(tmp_path / "saved")
        twin, loaded = context.fork(), Context.load(model, tmp_path / "saved")
        twin.truncate(100)
        for each in (context, twin, loaded):
            yield each.generate(each.tokens + TOKENS[:2], **LONG)

    model = Model(path)
    assert list(replies(model)) == list(replies(Model(path, draft_head=None)))
    assert len(policies) == 6
    assert all(0 < each.accepted < each.drafted for each in policies)
    assert busy_bytes(model) == 0


def test_requests_that_want_different_numbers_of_drafts_share_a_step(path):
    """One wants a single draft token, another three, and none two."""
    model, plain, rng = Model(path), Model(path, draft_head=None), np.random.default_rng(0)
    for _ in range(12):
        sizes = rng.integers([0, 5, 10], [250, 40, 70], (3, 3)).tolist()
        requests = [Request(TOKENS[at : at + length], max_tokens=most) for at, length, most in sizes]
        options = {"ignore_eos": True, "temperature": 0}
        ours, theirs = (each.generate_many(requests, **options) for each in (model, plain))
        assert [each.tokens for each in ours] == [each.tokens for each in theirs]


def test_a_rejected_draft_costs_no_second_pass(path, policies, monkeypatch):
    monkeypatch.setattr(engine, "_BURST_SECONDS", 0)
    model = Model(path)
    steps = record_steps(model)
    model.generate(TOKENS[:9], **LONG)
    assert policies[0].drafted > policies[0].accepted > 30
    assert steps == [[9]] + [[1]] * (99 - policies[0].accepted)


def test_drafting_goes_on_inside_a_step(path, policies, monkeypatch):
    monkeypatch.setattr(engine, "_BURST_SECONDS", 3600)
    model = Model(path)
    steps = record_steps(model)
    model.generate(TOKENS[:9], **LONG | {"max_tokens": 30})
    assert (len(steps), policies[0].accepted > 9) == (2, True)


def test_a_head_that_misses_is_left_alone(tmp_path, policies):
    Model(write_with_head("qwen35", tmp_path / "small")).generate("a", **LONG | {"max_tokens": 300})
    assert policies[0].accepted < 3 < policies[0].drafted < 20


@pytest.mark.parametrize(
    ("costs", "best"),
    [((1, 1.1, 1.2, 1.3), 3), ((1, 1.1, 1.3, 2), 2), ((1, 1.1, 1.7, 2.3), 1), ((1, 2, 3, 4), 0)],
)
def test_the_number_of_drafts_follows_what_rounds_cost(costs, best):
    """The machine's speed drifts by a factor of three, and each round is off by a few percent."""
    tuner, chosen, noise = _core.DraftCosts(), [], np.random.default_rng(0).normal(1, 0.03, 600)
    for length, factor in enumerate(noise * (2 + np.sin(np.arange(600) / 50))):
        pays = [0.75**count >= least for count, least in enumerate(tuner.choose(0.75), 1)]
        chosen.append([*pays, False].index(False) or int(length % 32 == 0))  # the policy tries one at times
        tuner.record(chosen[-1], costs[chosen[-1]] * factor, length, length + 1)
    assert chosen[300:].count(best) > 270


def test_a_head_with_several_residual_streams_changes_no_token(tmp_path, policies):
    model = Model(write_with_head("qwen4exp", tmp_path / "small"))
    prompts = [TOKENS[:70], TOKENS[:9]]
    assert model.generate_many(prompts, **LONG) == model.generate_many(prompts, draft=None, **LONG)
    assert policies[0].drafted > 0


def test_only_drafts_like_those_that_were_right_are_verified():
    """Every other token of this head is a clear choice and right. The others are close and wrong."""
    policy, verified = _core.DraftPolicy(timed=False), []
    for _ in range(30):
        assert policy.begin(3, 0.35) > 0
        if policy.offer(7, margin=9):
            policy.offer(8, margin=0.1)
        verified.append(policy.verified)
        policy.learn(policy.verified, 1, next=9)
    assert (2 in verified[:3], set(verified[9:])) == (True, {1})


def test_a_draft_that_is_not_verified_still_shows_that_the_head_is_right():
    policy, verified = _core.DraftPolicy(timed=False), []
    for sampled in [0] * 50 + [7] * 150:
        if policy.begin(1, 0.35):
            policy.offer(7, margin=1)
        verified.append(policy.verified)
        policy.learn(policy.verified, policy.verified * (sampled == 7), next=sampled)
    assert (set(verified[5:50]), set(verified[-50:])) == ({0}, {1})


def test_a_first_sample_that_fails_is_an_error(path, tmp_path):
    def spoil(tensors):
        tensors["output_norm.weight"] = tensors["output_norm.weight"] * np.nan

    with pytest.raises(ModelFileError):
        Model(rewrite(path, tmp_path / "nan.gguf", spoil)).generate(TOKENS[:9], **LONG)


def test_timed_drafts_change_no_token(path):
    model = Model(path)
    assert model.generate(TOKENS[:9], **LONG) == model.generate(TOKENS[:9], draft=None, **LONG)


def test_a_head_takes_no_memory_that_the_model_needs(path, policies):
    plain = Model(path, draft_head=None)
    expected = plain.generate(TOKENS[:90], **LONG)
    least = Context(plain)._state.sequence.bytes_for(192)
    for budget in (least, least + 9000, 2 * least):
        model = Model(path, cache_bytes=budget)
        assert model.generate(TOKENS[:90], **LONG) == expected
        assert used_bytes(model) <= budget
    assert policies[-1].accepted > 0


def test_the_heads_logits_do_not_depend_on_how_the_text_came(path):
    model = Model(path)
    _, logits = head_logits(model, TOKENS[:80])
    assert np.array_equal(logits, head_logits(model, TOKENS[:80], chunks=[1] * 70)[1])
    assert np.array_equal(logits[:1, :64], head_logits(model, TOKENS[:80], 1, vocabulary=64)[1])


def test_the_head_chooses_among_the_ids_that_the_text_uses(tmp_path):
    folder = write_with_head("qwen35", tmp_path / "small").with_suffix("")
    weights = weights_of(folder)
    weights["model.embed_tokens.weight"] = np.resize(weights["model.embed_tokens.weight"], (70000, 64))
    save_file(weights, folder / "model.safetensors")
    edit(folder / "config.json", vocab_size=70000)
    runtime, policy = Model(folder)._runtime, _core.DraftPolicy()
    for tokens, ids in [(TOKENS, 16384), ([20000] * 50, 32768), ([69999] * 50, 70000), (TOKENS, 16384)]:
        runtime.engine.step([_core.Span(runtime.disposable_state().sequence, tokens, 0, policy=policy)])
        assert policy.vocabulary(70000) == ids


def test_a_head_in_a_file_beside_the_model(path, tmp_path, monkeypatch):
    expected = head_logits(Model(path), TOKENS[:60])[1]
    main, head = split(path, tmp_path, "mtp-m-Q8_0.gguf")
    assert np.array_equal(head_logits(Model(main, weights="mapped"), TOKENS[:60])[1], expected)
    head.rename(tmp_path / "other.gguf")
    assert not Model(main)._runtime.engine.traits.draft_head
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Model(main, draft_head="other.gguf"))
    monkeypatch.chdir(path.parent)
    assert np.array_equal(head_logits(pickle.loads(pickled), TOKENS[:60])[1], expected)


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("Qwen3.5-9B-Q4_K_M.gguf", "mtp-Qwen3.5-9B-Q8_0.gguf"),
        ("qwen3.5-9b.BF16.gguf", "MTP/mtp-Qwen3.5-9B-BF16.gguf"),
        ("UD/Qwen3.5-9B-UD-IQ2_XXS-00001-of-00002.gguf", "mtp-Qwen3.5-9B-Q8_0.gguf"),
        ("Qwen3.5-2B-Q8_0.gguf", "mtp-Qwen3.5-2B.gguf"),
        ("Qwen3.5-9B-Base-Q8_0.gguf", None),
        ("sha256-0123", None),
    ],
)
def test_which_file_is_the_head(model, head):
    files = ["MTP/mtp-Qwen3.5-9B-BF16.gguf", "mtp-Qwen3.5-9B-Q8_0.gguf", "mtp-Qwen3.5-2B.gguf", model]
    assert draft_head_of(model, files) == head


def test_a_head_that_does_not_fit(path, tiny_file, tmp_path):
    main, head = split(path, tmp_path)
    with pytest.raises(UnsupportedModelError, match="draft head for 'qwen35moe', not 'llama'"):
        Model(tiny_file, draft_head=head)
    with pytest.raises(ModelFileError, match="is a draft head, not a model"):
        Model(head)
    with pytest.raises(TypeError, match="draft_head must be"):
        Model(main, draft_head=True)
    for spoil, error, cause in [
        (lambda: head.write_bytes(head.read_bytes()[:-999]), ModelFileError, "mtp-m-F32.gguf"),
        (lambda: shutil.copy(main, head), UnsupportedModelError, "has no draft head"),
    ]:
        spoil()
        with pytest.warns(UserWarning, match=f"without its draft head.*{cause}"):
            assert Model(main).generate("a", max_tokens=2, ignore_eos=True).tokens
        with pytest.raises(error, match=cause):
            Model(main, draft_head=head)


def test_a_head_without_attention_is_refused(tmp_path):
    whole = write_with_head("nemotron_h_moe", tmp_path / "small")
    name = f"blk.{read_keys(whole)['nemotron_h_moe.block_count'] - 1}.attn_output.weight"
    with pytest.raises(UnsupportedModelError, match="draft head without attention"):
        Model(whole, draft_head=rewrite(whole, tmp_path / "head.gguf", lambda tensors: tensors.pop(name)))


@pytest.mark.parametrize(("name", "words"), [("gpt2", "learned positions"), ("gemma4", "assistant")])
def test_a_head_of_a_family_that_has_none_is_refused(family, tmp_path, name, words):
    plain = family(name).path
    own = {key: value for key, value in read_keys(plain).items() if key.startswith(f"{name}.")}
    layers, width = own[f"{name}.block_count"], own[f"{name}.embedding_length"]
    keys = {key: value + value[-1:] for key, value in own.items() if isinstance(value, list)}
    keys |= {f"{name}.block_count": layers + 1, f"{name}.nextn_predict_layers": 1}

    def add_head(tensors):
        last, head = f"blk.{layers - 1}.", f"blk.{layers}."
        tensors |= {key.replace(last, head): value for key, value in tensors.items()}
        for part, shape in {"enorm": width, "hnorm": width, "eh_proj": (width, 2 * width)}.items():
            tensors[f"{head}nextn.{part}.weight"] = np.ones(shape, np.float32)

    with pytest.raises(UnsupportedModelError, match=words):
        Model(plain, draft_head=rewrite(plain, tmp_path / "head.gguf", add_head, keys))


def test_a_context_saved_before_the_head_was_converted_opens(path, tmp_path):
    context = Context(Model(split(path, tmp_path)[0], draft_head=None))
    context.eval(TOKENS[:50])
    context.save(tmp_path / "saved")
    assert np.array_equal(Context.load(Model(path), tmp_path / "saved").eval([1]), context.eval([1]))


def test_converting_keeps_a_whole_head_and_leaves_out_a_broken_one(path, tmp_path):
    folder = shutil.copytree(path.with_suffix(""), tmp_path / "small")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantized = llamacore.convert(folder, tmp_path / "q.gguf", quantize="Q4_K_M")
    assert read_keys(quantized)["qwen35moe.nextn_predict_layers"] == 1
    assert Model(quantized)._runtime.engine.traits.draft_head
    save_file(
        {k: w for k, w in weights_of(folder).items() if k != "mtp.norm.weight"}, folder / "model.safetensors"
    )
    with pytest.warns(UserWarning, match=r"draft head is left out.*mtp\.norm"):
        assert not Model(folder)._runtime.engine.traits.draft_head


@pytest.mark.parametrize("size", [512, 60])
def test_gemma_4s_assistant_changes_no_token(family, policies, tmp_path, size):
    case = family("gemma4")
    model = Model(case.path, draft_head=write_assistant(tmp_path / "assistant", case.folder))
    plain, context = Context(Model(case.path), size=size), Context(model, size=size)
    assert context.generate(TOKENS[:40], **LONG) == plain.generate(TOKENS[:40], **LONG)
    assert policies[0].drafted > 0


def test_an_assistant_of_another_model(family, tmp_path):
    case = family("gemma4")
    keys, tensors = read_model(write_assistant(tmp_path / "assistant", case.folder))
    for key, cause in [("attention.key_length_swa", "KV cache"), ("embedding_length_out", "another size")]:
        keys[f"gemma4-assistant.{key}"].value *= 2
        write_gguf(tmp_path / "other.gguf", keys, tensors)
        with pytest.raises(UnsupportedModelError, match=cause):
            Model(case.path, draft_head=tmp_path / "other.gguf")

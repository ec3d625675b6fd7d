"""Each family against transformers, on small random checkpoints.

Most tests compare with its stored results. Those that use `case.model` run it, and skip without torch.
"""

import numpy as np
import pytest
from cache import busy_bytes, record_steps, used_bytes
from families import (
    DECODERS,
    DOCUMENTS,
    ENCODERS,
    QUERY,
    REPRESENTATIVES,
    RERANKERS,
    VARIANTS,
    WINDOW,
    convert_family,
    run,
    sample,
    weights_of,
)
from reference import error
from rewriting import rewrite

from llamacore import Context, Model, ModelFileError, UnsupportedModelError, imatrix, quantize
from llamacore.runtime import engine

TOKENS = np.random.default_rng(1).integers(5, 256, 1000).tolist()
# Keys and values are rounded to float16, 2^-11, in each of up to six layers.
BOUND = 2**-9


def logits_of(path, tokens, **options):
    return Context(Model(path, **options)).eval(tokens, all_logits=True)


def check_logits(case):
    whole = logits_of(case.path, case.tokens)
    assert case.error(whole) < BOUND
    context = Context(Model(case.path, threads=3, weights="mapped"))
    assert np.array_equal([context.eval([token]) for token in case.tokens], whole)
    assert np.array_equal(Context(Model(case.path, batch_size=13)).eval(case.tokens), whole[-1])


@pytest.mark.parametrize("name", DECODERS + VARIANTS)
def test_the_logits_are_those_of_transformers_however_they_are_computed(family, name):
    check_logits(family(name))


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_every_kind_of_block_on_every_instruction_set(family, name, isa):
    check_logits(family(name))


@pytest.mark.parametrize("name", ENCODERS)
def test_the_embeddings_are_those_of_transformers(family, name):
    case = family(name)
    assert error(Model(case.path).embed(DOCUMENTS, pooling="mean", normalize=False), case.stored) < BOUND


@pytest.mark.parametrize("name", RERANKERS)
def test_the_scores_are_those_of_transformers(family, name):
    case = family(name)
    assert Model(case.path).rerank(QUERY, DOCUMENTS) == pytest.approx(case.stored, abs=BOUND)


def test_a_short_text_reuses_nothing_that_longrope_gave_its_long_factors(family):
    case = family("phi3-longrope")
    model = Model(case.path)
    model.generate(case.tokens, max_tokens=1)
    assert model.generate(case.tokens[:31], max_tokens=1).usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("qwen35", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen35", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("qwen3moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen3", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("gemma4", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ],
)
def test_fused_tensors(family, tmp_path, name, fused, parts):
    def fuse(tensors):
        pieces = [tensors.pop(f"blk.0.{part}.weight") for part in parts]
        tensors[f"blk.0.{fused}.weight"] = np.concatenate(pieces, axis=-2)

    case = family(name)
    path = rewrite(case.path, tmp_path / "fused.gguf", fuse)
    assert np.array_equal(logits_of(path, case.tokens), logits_of(case.path, case.tokens))


def test_the_first_files_of_qwen3_next(family, tmp_path):
    """They have the checkpoint's own matrix, with the inputs of each key head together."""

    def restore(tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        tensors["blk.0.ssm_in.weight"] = weights_of(case.folder)[
            "model.layers.0.linear_attn.in_proj_qkvz.weight"
        ]

    case = family("qwen3next")
    path = rewrite(case.path, tmp_path / "m.gguf", restore)
    for weights in ("packed", "mapped"):
        assert np.array_equal(
            logits_of(path, case.tokens, weights=weights), logits_of(case.path, case.tokens)
        )


def test_a_draft_block_is_passed_over(family, tmp_path):
    case = family("qwen35")
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    extra = {"blk.4.nextn.eh_proj.weight": np.ones((64, 128), np.float32)}
    path = rewrite(case.path, tmp_path / "m.gguf", lambda tensors: tensors.update(extra), keys)
    assert np.array_equal(logits_of(path, case.tokens), logits_of(case.path, case.tokens))


@pytest.mark.parametrize(
    ("name", "keys", "fault", "words"),
    [
        ("qwen3moe", {"qwen3moe.expert_used_count": 7}, ModelFileError, "expert_used_count"),
        ("qwen3moe", {"qwen3moe.expert_count": 5}, ModelFileError, "shape"),
        ("qwen35", {"qwen35.ssm.group_count": 4}, ModelFileError, "recurrent layers"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 3}, ModelFileError, "share"),
        ("glm4moe", {"glm4moe.expert_group_count": 3}, ModelFileError, "groups"),
        ("glm4moe", {"glm4moe.expert_group_used_count": 1}, ModelFileError, "groups"),
        ("glm4moe", {"glm4moe.expert_gating_func": 3}, UnsupportedModelError, "expert_gating_func"),
        ("modern-bert", {"modern-bert.attention.causal": True}, UnsupportedModelError, "causal"),
        ("modern-bert", {"modern-bert.hidden_activation": "relu"}, UnsupportedModelError, "relu"),
        ("gemma3", {"gemma3.attention.causal": False}, UnsupportedModelError, "bidirectional"),
    ],
)
def test_keys_that_cannot_be_right(family, tmp_path, name, keys, fault, words):
    with pytest.raises(fault, match=words):
        Model(rewrite(family(name).path, tmp_path / "m.gguf", keys=keys))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("size", [512, 90])
def test_every_way_to_a_text_gives_the_same_tokens(family, name, size, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_BURST_SECONDS", 0)  # or no draft tokens would be proposed
    path, prompt = family(name).path, TOKENS[:70]
    options = {"max_tokens": 80, "ignore_eos": True, "seed": 1, "logprobs": 0, "overflow": "shift"}
    options["logit_bias"] = dict.fromkeys(range(10, 12), 12)  # so that the text repeats itself
    expected = Model(path, context_size=size).generate(prompt, draft=None, **options)

    model = Model(path, context_size=size)
    assert model.generate_many([TOKENS[100:150], prompt, prompt[:40]], **options)[1] == expected
    again = model.generate(prompt, draft=None, **options)
    assert (again, again.usage.cached_tokens >= 64) == (expected, True)
    for draft in ("auto", Model(family("qwen35").path), Model(family("gpt2").path)):
        steps = record_steps(model)
        assert model.generate(prompt, draft=draft, **options) == expected
        assert max(map(sum, steps[2:])) > 1

    whole, context = prompt + expected.tokens, Context(model)
    logits = Context(model).eval(whole, all_logits=True)
    for length in (140, 60, 149, 1):
        context.truncate(min(len(context), length - 1))
        assert np.array_equal(context.eval(whole[len(context) : length]), logits[length - 1])
        context.save(tmp_path / "saved")
        for twin in (context.fork(), Context.load(model, tmp_path / "saved")):
            steps = record_steps(model)
            assert np.array_equal(twin.eval(whole[length : length + 1]), logits[length])
            assert steps == [[1]]
    del context, twin
    assert busy_bytes(model) == 0


def test_sliding_layers_keep_only_their_window(family):
    model = Model(family("gemma3").path, context_size=1000, batch_size=32)
    context, page = Context(model), 32 * 2 * 2 * 32 * 2
    context.eval(TOKENS[:960])
    assert used_bytes(model) <= 30 * page + 5 * (WINDOW // 32 + 3) * page


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_a_model_that_forgets_learns_where_prompts_part(family, name):
    model = Model(family(name).path)
    prompts = [TOKENS[:200] + TOKENS[n : n + 150] for n in range(300, 900, 150)]
    results = [model.generate(prompt, max_tokens=40, seed=1) for prompt in prompts]
    assert [result.usage.cached_tokens // 32 for result in results] == [0, 0, 6, 6]
    together = Model(family(name).path).generate_many(prompts, max_tokens=40, seed=1)
    assert (together, [each.usage.cached_tokens // 32 for each in together]) == (results, [0, 6, 6, 6])


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_a_model_that_forgets_does_not_compute_a_chat_again(family, name):
    """The next prompt drops the end of this one, as templates do with reasoning."""
    context = Context(Model(family(name).path))
    context.generate(TOKENS[:300], max_tokens=150, ignore_eos=True, draft=None)
    assert context.generate(TOKENS[:297] + TOKENS[500:520], max_tokens=1).usage.cached_tokens >= 288


def test_an_abandoned_pass_leaves_the_recurrent_state_alone(family):
    model = Model(family("qwen35").path, threads=1, context_size=1 << 16, batch_size=1 << 16)
    context = Context(model)
    context.eval(TOKENS[:50])

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model._runtime.engine.step([engine._core.Span(context._state.sequence, TOKENS * 60, 1)], interrupt)
    assert len(context._state.sequence) == 50
    assert np.array_equal(context.eval(TOKENS[50:51]), Context(model).eval(TOKENS[:51]))


def test_learned_positions_start_again_from_half_the_window(family):
    case = family("gpt2")
    context = Context(Model(case.path), size=44, keep=4)
    logits = context.eval(TOKENS[:90], all_logits=True)
    for position, skipped in [(43, 0), (44, 20), (63, 20), (64, 40), (89, 60)]:
        window = TOKENS[:4] + TOKENS[4 + skipped : position + 1]
        assert error(logits[position], run(case.model, window)[-1]) < BOUND
    assert context.dropped == 60
    with pytest.raises(ValueError, match="512 positions"):
        Model(case.path, context_size=513)


def test_alibi_meets_the_kept_tokens_at_their_place_in_the_window(tmp_path):
    """With one layer, no key depends on a forgotten token."""
    case = convert_family("bloom", tmp_path / "small", num_hidden_layers=1)
    logits = Context(Model(case.path), size=40, keep=4).eval(TOKENS[:300])
    assert error(logits, run(case.model, TOKENS[:4] + TOKENS[264:300])[-1]) < BOUND


@pytest.mark.parametrize(
    "name", ["qwen3moe", "qwen35moe", "gemma4", "gpt-oss", "falcon-7b", "glm4moe", "qwen4exp"]
)
def test_importance_and_quantizing(family, tmp_path, name):
    case = family(name)
    text = bytes(np.random.default_rng(0).integers(32, 127, 300, np.uint8)).decode()
    importance = imatrix(Model(case.path), text, tmp_path / "imatrix.gguf", context=64)
    path = quantize(case.path, tmp_path / "q.gguf", "Q8_0", imatrix=importance)
    whole = logits_of(path, case.tokens)
    # Weights are off by 2^-8 of their block's largest, which sends a few tokens to other experts.
    assert np.median([error(*rows) for rows in zip(sample(whole), case.stored, strict=True)]) < 2**-4
    assert np.array_equal(logits_of(path, case.tokens, batch_size=5, threads=3), whole)

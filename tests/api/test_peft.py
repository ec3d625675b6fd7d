"""PEFT adapters, against peft itself and against checkpoints with the adapter merged in."""

import pickle
import shutil

import families
import numpy as np
import pytest
from families import run
from peft_adapters import peft_for, write_peft
from rewriting import rewrite
from tiny_checkpoint import edit, edit_weights

import llamacore
from llamacore import Context, Lora, Model, ModelFileError, UnsupportedModelError

QUERIES = "model.layers.0.self_attn.q_proj"


def logprobs(model, tokens, lora=None):
    """Of the whole vocabulary, after each token but the last."""
    result = model.generate(tokens, prompt_logprobs=model.vocab_size, max_tokens=0, lora=lora)
    return np.array(
        [[value for _, value in sorted(each.alternatives.items())] for each in result.prompt_logprobs[1:]]
    )


def pair(module, rows=64, columns=64, value=0.1):
    return {
        f"{module}.lora_A.weight": np.full((2, columns), 0.1),
        f"{module}.lora_B.weight": np.full((rows, 2), value),
    }


@pytest.mark.parametrize(
    "name",
    [name for name in families.DECODERS if name not in ("qwen4exp", "gpt-oss-mxfp4", "phi3-longrope")]
    + ["llama-biases", "granite4", "deepseek2-halves", "falcon-one-norm", "qwen35-layer-types"],
)
def test_every_family_gives_the_results_of_the_merged_checkpoint(family, tmp_path, name):
    case = family(name)
    adapter, merged = peft_for(case.folder, tmp_path / "adapter", transposed=name == "gpt2")
    folder = shutil.copytree(case.folder, tmp_path / "small")
    edit_weights(folder, merged)
    expected = logprobs(
        Model(llamacore.convert(folder, tmp_path / "merged.gguf", quantize="F32")), case.tokens[:12]
    )
    model, lora = Model(case.path), Lora(adapter)
    # The two may round a key or a value to different float16 numbers.
    assert np.allclose(logprobs(model, case.tokens[:12], lora), expected, atol=2**-7)
    assert not np.allclose(logprobs(model, case.tokens[:12]), expected, atol=2**-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama-biases",
            {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3, "q_proj": 9}},
        ),
        ("llama-tied", {"target_modules": ["embed_tokens", "q_proj"], "use_rslora": True}),
        ("llama-tied", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", {"target_modules": ["embed_tokens", "k_proj", "down_proj"], "layers_to_transform": [1]}),
        *((name, {}) for name in ("phi3", "gpt2", "qwen35", "granite4", "gemma4")),
    ],
)
def test_the_logits_are_those_of_peft(family, tmp_path, name, settings):
    peft, torch, case = pytest.importorskip("peft"), pytest.importorskip("torch"), family(name)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(families.load(name, case.folder), config).eval()
    torch.manual_seed(0)
    for key, parameter in adapted.named_parameters():
        if "lora_" in key:
            parameter.data.normal_(0, 0.08)
    adapted.save_pretrained(tmp_path / "adapter")
    tokens, model = case.tokens[:24], Model(case.path)
    expected = np.float64(run(adapted, tokens[:-1]))
    expected -= np.logaddexp.reduce(expected, axis=1, keepdims=True)
    assert np.allclose(logprobs(model, tokens, Lora(tmp_path / "adapter")), expected, atol=2**-7)
    assert not np.allclose(logprobs(model, tokens), expected, atol=2**-4)


def test_a_folder_is_scaled_cached_and_read_again_when_it_changes(family, tmp_path):
    model, folder = Model(family("qwen2").path), write_peft(tmp_path / "adapter", pair(QUERIES))
    tokens, lora = family("qwen2").tokens, pickle.loads(pickle.dumps(Lora(folder)))
    first, doubled = logprobs(model, tokens, lora), logprobs(model, tokens, Lora(folder, 2))
    assert model.generate(tokens, max_tokens=1, lora=Lora(str(folder))).usage.cached_tokens == len(tokens) - 1
    edit(folder / "adapter_config.json", lora_alpha=4.0)
    assert np.array_equal(logprobs(model, tokens, lora), doubled)
    assert not np.array_equal(first, doubled)
    context = Context(model)
    context.generate(tokens, max_tokens=1, lora=lora)
    with pytest.raises(ValueError, match="adapter_config"):
        context.save(folder / "adapter_config.json")


def test_an_untrained_part_that_the_model_lacks_is_passed_over(family, tmp_path):
    model, tokens = Model(family("qwen2").path), family("qwen2").tokens
    both = pair(QUERIES) | pair("model.visual.blocks.0.attn.qkv", value=0)
    loras = [Lora(write_peft(tmp_path / str(len(each)), each)) for each in (both, pair(QUERIES))]
    assert np.array_equal(*(logprobs(model, tokens, lora) for lora in loras))


@pytest.mark.parametrize(
    ("factors", "config", "fault", "words"),
    [
        ({}, {"use_dora": True}, UnsupportedModelError, "sets use_dora to True.*merge_and_unload"),
        ({}, {"peft_type": "IA3"}, UnsupportedModelError, "sets peft_type to 'IA3'"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, UnsupportedModelError, "init_lora_weights"),
        ({}, {"alora_invocation_tokens": [1]}, UnsupportedModelError, "alora_invocation_tokens"),
        ({}, {"lora_alpha": "much"}, ModelFileError, "adapter_config.json is damaged"),
        ({}, {"alpha_pattern": {"(": 1}}, ModelFileError, "alpha_pattern"),
        (
            {"lm_head.weight": np.ones((320, 64))},
            {},
            UnsupportedModelError,
            "lm_head.weight.*modules_to_save",
        ),
        ({f"{QUERIES}.base_layer.bias": np.ones(64)}, {}, UnsupportedModelError, "base_layer.bias"),
        (pair("model.layers.7.mlp.up_proj"), {}, UnsupportedModelError, "changes model.layers.7.mlp.up_proj"),
        (pair(QUERIES, 96), {"base_model_name_or_path": "org/large"}, ModelFileError, "not fit.*org/large"),
        (pair(QUERIES, value=np.nan), {}, ModelFileError, "adapter's weights hold a NaN"),
    ],
)
def test_what_cannot_run_is_refused(family, tmp_path, factors, config, fault, words):
    lora = Lora(write_peft(tmp_path / "adapter", pair(QUERIES) | factors, **config))
    with pytest.raises(fault, match=words):
        Model(family("qwen2").path).stream("a", lora=lora)


def test_folders_that_are_no_adapter(tmp_path):
    with pytest.raises(ModelFileError, match="needs adapter_config"):
        Lora(tmp_path)
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(UnsupportedModelError, match="pickle"):
        Lora(tmp_path)


def test_parts_and_families_that_take_no_adapter(family, tmp_path):
    for name, module, size, words in [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.0.w1", (96, 64), "experts.0.w1"),
        ("deepseek2", "model.layers.0.self_attn.kv_b_proj", (64, 64), "kv_b_proj"),
        ("qwen4exp", QUERIES, (64, 64), "this model cannot take"),
    ]:
        with pytest.raises(UnsupportedModelError, match=words):
            Model(family(name).path).stream("a", lora=Lora(write_peft(tmp_path / name, pair(module, *size))))


def test_a_file_with_fused_matrices_takes_only_changes_to_the_others(family, tmp_path):
    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{each}")) for each in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)

    case = family("qwen2")
    fused = Model(rewrite(case.path, tmp_path / "fused.gguf", fuse))
    with pytest.raises(UnsupportedModelError, match=f"queries changes {QUERIES}.*merge_and_unload"):
        fused.stream("a", lora=Lora(write_peft(tmp_path / "queries", pair(QUERIES))))
    factors = pair(QUERIES, value=0) | pair(QUERIES.replace("q_proj", "o_proj"))
    lora = Lora(write_peft(tmp_path / "others", factors))
    assert np.array_equal(*(logprobs(model, case.tokens, lora) for model in (fused, Model(case.path))))

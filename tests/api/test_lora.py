import weakref

import numpy as np
import pytest
from rewriting import adapter_for, write_adapter

from llamacore import Context, Lora, Model, ModelFileError, Request, UnsupportedModelError
from llamacore.cli import main

PROMPT = np.random.default_rng(0).integers(5, 256, 40).tolist()
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 5}


def logprobs(completion):
    return [list(token.alternatives.values()) for token in completion.logprobs]


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "phi3", "gpt2", "qwen35", "gemma4", "qwen35moe"])
def test_an_adapter_gives_the_results_of_the_merged_weights(family, tmp_path, name):
    path = family(name).path
    lora, merged = adapter_for(path, tmp_path, scale=0.7)
    greedy = OPTIONS | {"temperature": 0}  # a sample would depend on the order of all nearly tied tokens
    model, expected = Model(path), Model(merged).generate(PROMPT, **greedy)
    result = model.generate(PROMPT, lora=lora, **greedy)
    assert result.tokens == expected.tokens != model.generate(PROMPT, **greedy).tokens
    # The two may round a key or a value to different float16 numbers.
    assert np.allclose(logprobs(result), logprobs(expected), atol=2**-8)
    assert model.score(PROMPT, [[7, 8]], lora=lora) == pytest.approx(
        Model(merged).score(PROMPT, [[7, 8]]), abs=2**-7
    )


def test_llama_cpp_reads_the_adapter_alike(family, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = family("qwen2").path
    lora, _ = adapter_for(path, tmp_path, scale=0.5)
    peer = llama_cpp.Llama(
        str(path), lora_path=str(lora.path), lora_scale=0.5, logits_all=True, verbose=False
    )
    peer.eval(PROMPT)
    best = Model(path).generate(PROMPT, lora=lora, **OPTIONS).logprobs[0].alternatives
    assert list(best.values()) == pytest.approx(
        peer.logits_to_logprobs(peer.scores[39])[list(best)], abs=0.02
    )


def test_adapters_share_a_batch_and_no_prefix(tiny_file, tmp_path):
    first, second = (adapter_for(tiny_file, tmp_path, seed)[0] for seed in range(2))
    loras = [first, None, second, first, Lora(first.path, -1)]
    alone = [Model(tiny_file).generate(PROMPT, lora=lora, **OPTIONS) for lora in loras]
    model = Model(tiny_file)
    assert model.generate_many([Request(PROMPT, lora=lora) for lora in loras], **OPTIONS) == alone
    assert len({tuple(result.tokens) for result in alone}) == 4
    assert model.generate(PROMPT, lora=Lora(second.path), **OPTIONS).usage.cached_tokens == 39


def test_a_context_changes_its_adapter_with_each_call(tiny_file, tiny, tmp_path):
    lora, context = adapter_for(tiny_file, tmp_path)[0], Context(Model(tiny_file))
    for each in (lora, None, lora):
        assert context.generate(PROMPT, lora=each, **OPTIONS) == tiny.generate(PROMPT, lora=each, **OPTIONS)
    context.save(tmp_path / "saved")
    expected = Context(tiny).eval([*context.tokens, 1])
    for twin in (Context.load(tiny, tmp_path / "saved"), context.fork(), context):
        assert np.array_equal(twin.eval([1]), expected)


def test_the_flags(tiny_file, tiny, tmp_path, capsys):
    lora, _ = adapter_for(tiny_file, tmp_path)
    for flags, scale in [(["--lora", str(lora.path)], 1), (["--lora-scaled", f"{lora.path}:3"], 3)]:
        assert not main(["run", "-m", str(tiny_file), "-p", "abc", "-n", "9", "-s", "1", *flags])
        expected = tiny.generate("abc", max_tokens=9, seed=1, lora=Lora(lora.path, scale))
        assert capsys.readouterr().out == f"{expected}\n"
    for given, words in [(f"{lora.path}:nan", "scale must be finite"), (str(lora.path), "takes FILE:SCALE")]:
        assert main(["run", str(tiny_file), "-p", "abc", "--lora-scaled", given]) == 1
        assert words in capsys.readouterr().err


def test_wrong_adapters(tiny_file, tiny, tmp_path):
    def pair(name, a=(2, 64), b=(64, 2)):
        return {f"{name}.lora_a": np.ones(a, np.float32), f"{name}.lora_b": np.ones(b, np.float32)}

    for architecture, tensors, fault, words in [
        ("qwen2", pair("blk.0.attn_q.weight"), ModelFileError, "'qwen2', and the model's is 'llama'"),
        (
            "llama",
            pair("blk.0.attn_q.weight", a=(2, 7)),
            ModelFileError,
            r"attn_q.weight.lora_a' has the shape \[2, 7\]",
        ),
        ("llama", pair("blk.9.attn_q.weight"), UnsupportedModelError, "blk.9.attn_q"),
        ("llama", {}, ModelFileError, "without weights"),
    ]:
        path = write_adapter(tmp_path / f"{len(words)}.gguf", architecture, tensors)
        with pytest.raises(fault, match=words):
            tiny.stream("a", lora=Lora(path))
    with pytest.raises(ModelFileError, match="not a LoRA adapter"):
        tiny.stream("a", lora=Lora(tiny_file))
    with pytest.raises(TypeError, match="Lora"):
        tiny.stream("a", lora=str(tiny_file))
    with pytest.raises(FileNotFoundError):
        Lora(tmp_path / "missing.gguf")
    with pytest.raises(ValueError, match="finite"):
        Lora(tiny_file, float("nan"))


def test_a_batch_with_more_adapters_than_are_kept_loads_each_once(tiny_file, tmp_path):
    data, model = adapter_for(tiny_file, tmp_path)[0].path.read_bytes(), Model(tiny_file)
    for index in range(20):
        (tmp_path / f"{index}.gguf").write_bytes(data)
    loras = [Lora(tmp_path / f"{index}.gguf") for index in range(20)]
    loaded = [model._runtime.loras.get(lora) for lora in 3 * loras]
    assert len({id(each.core) for each in loaded}) == 20
    cores = [weakref.ref(each.core) for each in loaded[:20]]
    del loaded
    assert [core() is not None for core in cores] == 4 * [False] + 16 * [True]
    assert model._runtime.loras.get(loras[0]).serial == 21

"""On every GPU, a token's logits do not depend on how the work is batched."""

# ruff: noqa: F811 (the fixture is imported)
import numpy as np
import pytest
from cache import record_steps
from rewriting import adapter_for
from test_models import TOKENS, gpu, in_pieces  # noqa: F401
from tiny_model import WIDE, TinyModel
from units import NVIDIA

from llamacore import Context, Model, _core


def test_wide_matrices_round_alike_in_every_kernel(gpu, tmp_path):
    """Rows of more than 1,024 columns give a slice several chunks, here in the middle of a round."""
    tiny = TinyModel(["Q4_K", "Q6_K", "F16"], layers=1, **WIDE | {"width": 1280, "hidden": 256})
    model = Model(tiny.write(tmp_path / "m.gguf"), device=gpu.id)
    sizes = (1, 2, 5, 9, 20, 40, 70) if gpu.name in NVIDIA else (1, 2, 5, 9)  # one for each of their kernels
    whole = Context(model).eval(TOKENS[: sum(sizes)], all_logits=True)
    assert np.array_equal(in_pieces(Context(model), TOKENS[: sum(sizes)], sizes), whole)


@pytest.mark.parametrize(("size", "keep", "kind"), [(600, 0, "f16"), (300, 270, "q8_0"), (200, 3, "f16")])
def test_a_long_context_gives_the_same_bits_whether_it_is_split_or_not(gpu, tmp_path, size, keep, kind):
    """Short pieces are split among groups, and long ones are not. They end around a segment's end."""
    tiny = TinyModel(layers=1, heads=2, kv_heads=1)
    tiny.keys["llama.context_length"] = 600
    model = Model(tiny.write(tmp_path / "m.gguf"), device=gpu.id, batch_size=600)
    whole, cut = (Context(model, size=size, keep=keep, cache_type=kind) for _ in "12")
    pieces = in_pieces(cut, TOKENS[:530], (253, 1, 4, 1, 38, 7, 205, 2, 1, 1))
    assert np.array_equal(pieces, whole.eval(TOKENS[:530], all_logits=True))


@pytest.mark.parametrize("name", ["gemma2", "nemotron_h_moe", "deepseek2", "qwen4exp"])
def test_other_sequences_in_the_batch_change_no_bit(gpu, family, name):
    core = Model(family(name).path, device=gpu.id)._runtime.engine.core

    def run(texts):
        """Each text's first tokens make one step, and its last token another."""
        sequences = [core.new_sequence(512, 0, ("f16", "f16")) for _ in texts]
        for part in (slice(-1), slice(-1, None)):
            spans = [_core.Span(each, text[part], 1) for each, text in zip(sequences, texts, strict=True)]
            logits = core.step(spans, 0, lambda: None, None)
        return np.concatenate(logits)

    texts = [TOKENS[10 * i :][:length] for i, length in enumerate([2, 23, 3, 2, 5, 2, 2, 3, 2])]
    assert np.array_equal(run(texts)[:3], np.concatenate([run([text]) for text in texts[:3]]))


def test_replies_in_a_batch_with_reused_prefixes_are_the_solo_replies(gpu, tiny_file):
    options = {"max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 2}
    prompts = [TOKENS[:40] + TOKENS[50 * i :][:i] for i in range(1, 5)]
    together = Model(tiny_file, device=gpu.id).generate_many(prompts, **options)
    for prompt, reply in zip(prompts, together, strict=True):
        alone = Model(tiny_file, device=gpu.id).generate(prompt, **options)
        assert (reply.tokens, reply.logprobs) == (alone.tokens, alone.logprobs)


def test_an_adapter_in_the_batch_changes_no_bit_of_the_others(gpu, family, tmp_path):
    path = family("gemma2").path
    lora, _ = adapter_for(path, tmp_path)
    model, options = (
        Model(path, device=gpu.id),
        {"max_tokens": 4, "ignore_eos": True, "seed": 1, "logprobs": 2},
    )
    alone = Model(path, device=gpu.id).generate(TOKENS[:5], **options)
    with model.stream(TOKENS[5:8], lora=lora, max_tokens=400, ignore_eos=True) as adapted:
        next(adapted)
        steps = record_steps(model)
        assert model.generate(TOKENS[:5], **options).logprobs == alone.logprobs
    assert max(map(len, steps)) == 2

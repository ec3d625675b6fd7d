"""Whole models on each GPU back end, against numpy, transformers and the CPU."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from blocks import FORMATS, decode, random_blocks
from cache import busy_bytes, record_steps
from families import DECODERS, ENCODERS, REPRESENTATIVES
from reference import error
from rewriting import adapter_for, rewrite
from tiny_model import VOCAB_SIZE, WIDE, TinyModel
from units import GPUS, NVIDIA, device_of, is_emulated, open_unit

import llamacore
from llamacore import Context, Model, _core, imatrix

TOKENS = np.random.default_rng(0).integers(5, 256, 2000).tolist()


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    monkeypatch.setenv("LLAMACORE_KERNELS", "auto" if GPUS[request.param][1] else "portable")
    monkeypatch.setenv("LLAMACORE_GEMM", "own")
    # Keys and values are rounded to float16, 2^-11, in each of up to six layers. Tensor cores round the
    # inputs and weights of each matmul likewise.
    bound = 2**-7 if request.param in NVIDIA else 2**-9
    return SimpleNamespace(name=request.param, id=device_of(request.param).id, bound=bound)


def in_pieces(context, tokens, sizes=(1, 1, 3, 20)):
    """A piece for each class of kernel, and then the rest."""
    pieces = np.split(np.array(tokens), np.cumsum(sizes))
    return np.concatenate([context.eval(piece.tolist(), all_logits=True) for piece in pieces if len(piece)])


def passed_through(models, context, folder):
    """Saves a context, and returns it as each model opens it. Each must save it again with the same bytes."""
    context.save(folder / "0")
    opened = []
    for index, model in enumerate(models):
        opened.append(Context.load(model, folder / str(index)))
        opened[-1].save(folder / str(index + 1))
        assert (folder / str(index + 1)).read_bytes() == (folder / "0").read_bytes()
    return opened


def on_cpu(path, tokens, **options):
    return Context(Model(path, device="cpu"), **options).eval(tokens, all_logits=True)


# Emulation and PoCL are slow, so they get one family for each kind of block. One emulated device, which
# compiles faster than PoCL, also gets a query scale that grows and a delta net with grouped heads.
SOME = list(dict.fromkeys([*REPRESENTATIVES, "qwen4exp"]))
FAMILY_CASES = [
    (gpu, name) for gpu in GPUS for name in (SOME if is_emulated(gpu) or gpu == "opencl" else DECODERS)
]
FAMILY_CASES += [
    ("metal-32", name) for name in ("mistral3", "qwen3next") if "metal-32" in GPUS and name not in SOME
]


@pytest.mark.parametrize(("gpu", "name"), FAMILY_CASES, indirect=["gpu"])
def test_each_family_gives_the_logits_of_transformers(gpu, family, name):
    case = family(name)
    model = Model(case.path, device=gpu.id)
    logits = in_pieces(Context(model), case.tokens)
    assert case.error(logits) < gpu.bound
    assert model.device.on_cpu == ({1: "the n-gram table stays in the file"} if name == "qwen4exp" else {})
    assert model.device.batch_invariant
    assert np.array_equal(Context(model).eval(case.tokens, all_logits=True), logits)
    half = Model(case.path, device=gpu.id, gpu_layers=model.device.gpu_layers // 2 or 1)
    assert error(Context(half).eval(case.tokens), on_cpu(case.path, case.tokens)[-1]) < gpu.bound


def test_each_mix_of_residual_streams_has_its_own_bias(gpu, family, tmp_path):
    def add_biases(tensors):
        rng = np.random.default_rng(0)
        for name in [name for name in tensors if "hc_" in name and name.endswith("_down.weight")]:
            tensors[name.replace("weight", "bias")] = np.float32(rng.normal(0, 1, len(tensors[name])))

    case = family("qwen4exp")
    path = rewrite(case.path, tmp_path / "m.gguf", add_biases)
    logits = in_pieces(Context(Model(path, device=gpu.id)), case.tokens[:6], sizes=[1] * 5)
    assert error(logits, on_cpu(path, case.tokens[:6])) < gpu.bound


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("bert-sentence", None),
        ("bert-sentence", 1),
        ("xlm-roberta-cross", None),
        ("xlm-roberta-cross", 1),
        ("modern-bert", None),
    ],
)
def test_encoders(gpu, family, name, layers):
    texts = ["a cat sat on the mat, and then it went out.", "", "tea " * 25]
    ours, theirs = (
        model.embed(texts, pooling="mean") if name in ENCODERS else model.rerank("a cat", texts)
        for model in (Model(family(name).path, device=gpu.id, gpu_layers=layers), Model(family(name).path))
    )
    assert error(ours, theirs) < gpu.bound


@pytest.mark.parametrize("layers", [None, 1])
@pytest.mark.parametrize("formats", [FORMATS, FORMATS[::-1]], ids=["mixed", "others mixed"])
def test_every_format(gpu, tmp_path, formats, layers):
    tiny = TinyModel(formats, **WIDE)
    model = Model(tiny.write(tmp_path / "m.gguf"), device=gpu.id, gpu_layers=layers)
    assert (model.device.gpu_layers, model.device.batch_invariant) == (layers or 2, True)
    # As on the CPU where inputs are rounded to 8 bits.
    bound = gpu.bound if layers is None else 0.009 * 9**0.5 * 2
    assert error(in_pieces(Context(model), TOKENS[:100]), tiny.logits(TOKENS[:100])) < bound


@pytest.mark.parametrize(
    ("name", "growth", "codebook"), [("IQ1_M", 60 / 56, 16384), ("IQ3_XXS", 100 / 98, 1024), ("Q1_0", 1, 0)]
)
def test_the_smallest_formats_stay_small(gpu, tmp_path, name, growth, codebook):
    tiny, device = TinyModel([name], layers=1, **WIDE | {"width": 2048}), open_unit(gpu.name)
    path, before = tiny.write(tmp_path / "m.gguf"), device.used_bytes
    matrices = [raw for raw, format in tiny.tensors.values() if format == name]
    with Model(path, device=gpu.id) as model:
        assert model.device.on_cpu == {}
        # Rows are padded to a multiple of 8, and a matrix to one of 256 bytes.
        most = sum((len(raw) + 7) * (growth * raw.shape[1] + 4) + codebook + 256 for raw in matrices)
        assert sum(raw.nbytes for raw in matrices) <= device.used_bytes - before <= most


def test_stacked_experts_share_a_codebook(gpu, tmp_path):
    """Every expert is in use, so that no rounding can change the choice."""
    tiny, rng = TinyModel(layers=1, **WIDE), np.random.default_rng(0)
    tiny.keys |= {"llama.expert_count": 3, "llama.expert_used_count": 3}
    tiny.tensors["blk.0.ffn_gate_inp.weight"] = (np.float32(rng.normal(0, 0.05, (3, 256))), "F32")
    stacks = {}
    for part, name in {"gate": "IQ2_XS", "up": "IQ2_XS", "down": "IQ3_XXS"}.items():
        rows, cols = tiny.tensors.pop(f"blk.0.ffn_{part}.weight")[0].shape
        raw = random_blocks(rng, name, 3 * rows, cols, cols**-0.5)
        stacks[f"blk.0.ffn_{part}_exps.weight"] = (raw.reshape(3, rows, -1), name)
    tiny.tensors |= stacks
    model = Model(tiny.write(tmp_path / "m.gguf"), device=gpu.id)
    tiny.tensors |= {key: (decode(*stack), "F32") for key, stack in stacks.items()}
    expected = on_cpu(tiny.write(tmp_path / "floats.gguf"), TOKENS[:40])
    assert model.device.on_cpu == {}
    assert error(in_pieces(Context(model), TOKENS[:40]), expected) < gpu.bound


@pytest.mark.parametrize(("size", "keep"), [(40, 4), (16, 0), (100, 37)])
def test_a_shifted_window_matches_numpy(gpu, tiny_file, size, keep):
    context = Context(Model(tiny_file, device=gpu.id, batch_size=90), size=size, keep=keep)
    logits = in_pieces(context, TOKENS[:300], (150, 1, 1, 5))
    assert error(logits, TinyModel().logits(TOKENS[:300], size, keep)) < gpu.bound


@pytest.mark.parametrize(("size", "keep"), [(512, 0), (42, 7)])
def test_sparse_attention_picks_the_blocks_that_the_cpu_does(gpu, family, size, keep):
    """With a shift, the kept prefix and the window both end inside a block."""
    path = family("qwen4exp").path
    model, expected = Model(path, device=gpu.id), on_cpu(path, TOKENS[:70], size=size, keep=keep)
    logits = in_pieces(Context(model, size=size, keep=keep), TOKENS[:70], (38, 1, 7, 1))
    assert (
        np.sort(list(map(error, logits, expected)))[-3] < 2 * gpu.bound
    )  # two scores may be too close to call
    last = Context(model, size=size, keep=keep).eval(TOKENS[:70])
    assert np.array_equal(last, logits[-1])


def test_sparse_attention_reads_a_cache_of_4_bits_as_the_cpu_does(gpu, family):
    """The median passes over the tokens for which rounding picks another block."""
    path, options = family("qwen4exp").path, {"cache_type": ("f16", "q4_0")}
    logits = Context(Model(path, device=gpu.id, **options)).eval(TOKENS[:60], all_logits=True)
    assert np.median(list(map(error, logits, on_cpu(path, TOKENS[:60], **options)))) < 2**-6


def test_sequences_of_any_kind_share_a_step(gpu, tiny_file):
    model = Model(tiny_file, device=gpu.id)
    kinds = [(512, "f16"), (64, "f16"), (512, "q8_0"), (512, "f16")]
    texts = [TOKENS[:50], TOKENS[60:200], TOKENS[50:51], TOKENS[200:500]]
    sequences = [model._runtime.engine.core.new_sequence(size, 4, (kind, kind)) for size, kind in kinds]
    model._runtime.engine.step([_core.Span(sequences[3], texts[3][:-1], 0)])
    spans = zip(sequences, [*texts[:3], texts[3][-1:]], [1, 2, 1, 1], strict=True)
    logits = np.concatenate(model._runtime.engine.step([_core.Span(*span) for span in spans]))
    alone = [on_cpu(tiny_file, t, size=s, cache_type=k) for t, (s, k) in zip(texts, kinds, strict=True)]
    for row, (text, position) in zip(logits, [(0, -1), (1, -2), (1, -1), (2, -1), (3, -1)], strict=True):
        assert error(row, alone[text][position]) < (2**-6 if text == 2 else gpu.bound)


@pytest.mark.parametrize("layers", [None, 1])
def test_forks_and_a_growing_cache_change_no_bit(gpu, tiny_file, layers):
    model = Model(tiny_file, device=gpu.id, gpu_layers=layers, context_size=2000)
    context = Context(model)
    context.eval(TOKENS[:45])
    expected = context.fork().eval(TOKENS[45:50])
    other = context.fork()
    other.eval(TOKENS[100:1300])
    assert np.array_equal(context.eval(TOKENS[45:50]), expected)
    del context, other
    assert busy_bytes(model) == 0


@pytest.mark.parametrize("kind", ["f16", ("q8_0", "q4_0"), ("q4_0", "f16")])
def test_a_saved_context_opens_on_any_device(gpu, tiny_file, tmp_path, kind):
    models = [Model(tiny_file, device=gpu.id, gpu_layers=layers) for layers in (2, 1, 0)]
    context = Context(models[0], size=70, cache_type=kind)
    context.eval(TOKENS[:200])
    opened = passed_through(models, context, tmp_path)
    expected = context.eval(TOKENS[200:201])
    for loaded in opened:
        # The one new key and value may round to other codes.
        assert error(loaded.eval(TOKENS[200:201]), expected) < (gpu.bound if kind == "f16" else 2**-6)


def test_a_seed_gives_the_same_text_in_every_run_with_or_without_drafts(gpu, tiny_file):
    options = {"max_tokens": 60, "ignore_eos": True, "seed": 1, "logprobs": 0, "logit_bias": {10: 12, 11: 12}}
    first, second = (Model(tiny_file, device=gpu.id) for _ in "12")
    steps = record_steps(first)
    assert first.generate(TOKENS[:20], **options) == second.generate(TOKENS[:20], draft=None, **options)
    assert max(map(sum, steps[1:])) > 1


def test_activations_beyond_float16_stay_right_over_a_long_text(gpu, tmp_path):
    tiny = TinyModel(["F16"])
    tiny.tensors["blk.0.ffn_up.weight"][0].view(np.float16)[:] *= 60_000
    tiny.keys["llama.context_length"] = 2000
    path = tiny.write(tmp_path / "m.gguf")
    logits, expected = (
        in_pieces(Context(Model(path, device=gpu.id)), TOKENS, (1990, 1, 1)),
        on_cpu(path, TOKENS),
    )
    assert max(map(error, logits, expected)) < gpu.bound
    assert error(logits[-100:], expected[-100:]) < 2 * error(logits[:100], expected[:100]) + 2**-14


def test_damaged_weights_are_an_error_and_not_a_token(gpu, tmp_path):
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_down"):
        tiny = TinyModel()
        tiny.tensors[f"blk.0.{name}.weight"][0][3, 5] = np.nan
        with pytest.raises(llamacore.ModelFileError, match="NaN"):
            Model(tiny.write(tmp_path / f"{name}.gguf"), device=gpu.id).generate("abc" * 20)


@pytest.mark.parametrize("layers", [None, 1])
def test_an_adapter_gives_the_results_of_the_merged_weights(gpu, family, tmp_path, layers):
    path = family("qwen2").path
    lora, merged = adapter_for(path, tmp_path)
    scores = Model(path, device=gpu.id, gpu_layers=layers).score(TOKENS[:40], [[7, 8]], lora=lora)
    assert scores == pytest.approx(Model(merged).score(TOKENS[:40], [[7, 8]]), abs=4 * gpu.bound)


def test_hidden_states_are_those_of_the_cpu(gpu, tiny, tiny_file):
    for layers in (None, 1):
        states = Model(tiny_file, device=gpu.id, gpu_layers=layers, batch_size=24).hidden_states(TOKENS[:40])
        assert error(states, tiny.hidden_states(TOKENS[:40])) < gpu.bound


def test_importance_is_that_of_the_cpu(gpu, family, tmp_path):
    text = bytes(np.random.default_rng(0).integers(32, 127, 200, np.uint8)).decode()
    ours, theirs = (
        gguf.GGUFReader(imatrix(Model(family("qwen3moe").path, device=d), text, tmp_path / d, context=64))
        for d in (gpu.id, "cpu")
    )
    for a, b in zip(ours.tensors, theirs.tensors, strict=True):
        assert (a.name, error(a.data, b.data) < 2**-4) == (b.name, True)  # a token may visit another expert


def test_closing_frees_the_device_and_a_budget_holds(gpu, tiny_file):
    device = open_unit(gpu.name)
    before = device.used_bytes
    with Model(tiny_file, device=gpu.id, cache_bytes=100_000) as model:
        assert len(model.generate(TOKENS[:20], max_tokens=5, ignore_eos=True).tokens) == 5
        assert device.used_bytes > before + 4 * 48 * VOCAB_SIZE
        with pytest.raises(llamacore.OutOfMemoryError, match="cache_bytes"):
            model.generate(TOKENS[:400])
    del model
    assert device.used_bytes <= before


# Emulation is slow, so it gets one.
REAL_CASES = [(gpu, mix) for gpu in GPUS for mix in ("F16", "Q8_0", "Q4_K_M")]
REAL_CASES = [case for case in REAL_CASES if not is_emulated(case[0]) or case == ("metal-32", "Q4_K_M")]


@pytest.mark.parametrize(("gpu", "mix"), REAL_CASES, indirect=["gpu"])
def test_smollm2_agrees_with_the_cpu(gpu, smol_id, mix):
    def logprobs(model):
        tokens = model.tokenizer.encode(" ".join(llamacore.Model.__doc__.split()))[:40]
        logits = np.float64(in_pieces(Context(model), tokens, (34, 1, 1)))
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    expected = logprobs(Model(smol_id, quantize=mix, device="cpu"))
    for layers in (30, 15):
        model = Model(smol_id, quantize=mix, device=gpu.id, gpu_layers=layers)
        assert model.device.gpu_layers == layers
        assert (np.exp(expected) * (expected - logprobs(model))).sum(1).mean() < (
            0.001 if mix == "F16" else 0.02
        )

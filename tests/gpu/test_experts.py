"""Mixtures of experts on each GPU back end, and split between it and the CPU."""

# ruff: noqa: F811 (the fixture is imported)
import json

import numpy as np
import pytest
from reference import error
from rewriting import adapter_for, rewrite
from test_models import TOKENS, gpu, in_pieces, on_cpu  # noqa: F401
from units import GPUS, is_emulated, open_unit

from llamacore import Context, Model
from llamacore.cli import main
from llamacore.hardware import memory

FAMILIES = ["mixtral", "qwen3moe", "qwen35moe", "gemma4-moe", "gpt-oss-mxfp4"]
# Emulation is slow, so it gets a card with memory of its own, and one device for what only the host decides.
FEW = [name for name in GPUS if not is_emulated(name) or name == "metal-64"]
few = pytest.mark.parametrize("gpu", FEW, indirect=True)
unemulated = pytest.mark.parametrize("gpu", [name for name in GPUS if not is_emulated(name)], indirect=True)


def with_experts(source, out, count, used, hidden=32):
    """Qwen3's with new experts. The router's rows repeat, so that its scores tie or else lie well apart."""
    rng = np.random.default_rng(0)

    def change(tensors):
        for name, old in tensors.items():
            if "gate_inp" in name:
                tensors[name] = np.float32(rng.integers(-8, 9, (count, 1)) / 8) * old[0]
            elif "_exps" in name:
                shape = (64, hidden) if "down" in name else (hidden, 64)
                tensors[name] = np.float32(rng.normal(0, shape[1] ** -0.5, (count, *shape)))

    keys = {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}
    return rewrite(source, out, change, {f"qwen3moe.{key}": value for key, value in keys.items()})


@few
@pytest.mark.parametrize(("count", "used"), [(300, 8), (70, 40), (33, 1)])
def test_routing_among_many_experts_is_that_of_the_cpu(gpu, family, tmp_path, count, used):
    path = with_experts(family("qwen3moe").path, tmp_path / "m.gguf", count, used)
    tokens = TOKENS[: 4 + count // used + 1]  # so that the last piece is sorted by expert
    logits = in_pieces(Context(Model(path, device=gpu.id)), tokens, (1, 3))
    assert max(map(error, logits, on_cpu(path, tokens))) < 2 * gpu.bound


@few
@pytest.mark.parametrize("name", FAMILIES)
def test_experts_on_the_cpu_give_the_logits_of_transformers(gpu, family, name):
    case = family(name)
    model = Model(case.path, device=gpu.id, cpu_moe=True, weights="mapped")
    assert model.device.on_cpu == {"experts": "cpu_moe"}
    assert list(model.device.cpu_experts) == list(range(model.device.gpu_layers))
    assert "stream" not in model.device
    # The CPU rounds the inputs of quantized weights to 8 bits.
    assert case.error(in_pieces(Context(model), case.tokens)) < (0.02 if "mxfp4" in name else gpu.bound)


@few
@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss-mxfp4"])
def test_streamed_experts_give_the_bits_of_resident_ones(gpu, family, name):
    least = {"qwen35moe": 96, "gpt-oss-mxfp4": 64}[name]
    split, whole = (Model(family(name).path, device=gpu.id, cpu_moe=n) for n in (2, False))
    assert not split.device.batch_invariant
    assert (
        "layers; the experts of layers 0-1 on the CPU: cpu_moe; "
        f"a batch of {least} tokens or more streams experts through the GPU; "
        "the last bits of a result depend on its batch: "
    ) in split.device
    for count in (least, least - 1):
        logits = [Context(model).eval(TOKENS[:count], all_logits=True) for model in (split, whole)]
        assert np.array_equal(*logits) == (count == least)


@unemulated
def test_an_adapter_acts_on_the_router_of_experts_on_the_cpu(gpu, family, tmp_path):
    path = family("gemma4-moe").path
    lora, merged = adapter_for(path, tmp_path)
    scores = Model(path, device=gpu.id, cpu_moe=True).score(TOKENS[:10], [[7, 8]], lora=lora)
    assert scores == pytest.approx(Model(merged).score(TOKENS[:10], [[7, 8]]), abs=4 * gpu.bound)


@unemulated
def test_experts_take_a_large_batch_in_rounds(gpu, family, tmp_path):
    path = with_experts(family("qwen3moe").path, tmp_path / "m.gguf", 6, 2)
    expected = on_cpu(path, TOKENS[:1100], size=1100)
    large = Context(Model(path, device="cpu", batch_size=1100), size=1100)
    assert np.array_equal(large.eval(TOKENS[:1100], all_logits=True), expected)
    streaming = Context(Model(path, device=gpu.id, cpu_moe=1), size=1100)
    errors = list(map(error, streaming.eval(TOKENS[:1100], all_logits=True), expected))
    assert np.sort(errors)[-4] < 2 * gpu.bound  # a score near 0 may change its sign, and so the experts


@few
def test_experts_leave_a_small_budget_before_any_layer_does(gpu, family, tmp_path):
    """Each layer's experts take 4 MiB on the device, and so does the buffer that streams them."""
    path = with_experts(family("qwen3moe").path, tmp_path / "m.gguf", 32, 2, hidden=102)
    device, expected = open_unit(gpu.name), on_cpu(path, TOKENS[:3])[-1]
    for mebibytes, options, on_host, streams in (
        (16, {}, [], False),
        (9, {}, [0, 1], True),
        (9, {"weights": "mapped"}, [0], False),
        (9, {"weights": "mapped", "cache_bytes": 4 << 20}, [0, 1], False),
        (4, {}, [0, 1], False),
    ):
        before = device.used_bytes
        with Model(path, device=gpu.id, gpu_bytes=mebibytes << 20, **options) as model:
            assert (model.device.gpu_layers, "streams" in model.device) == (2, streams)
            assert model.device.cpu_experts == dict.fromkeys(on_host, "no room on the device")
            assert model.device.on_cpu == ({"experts": "no room on the device"} if on_host else {})
            assert error(Context(model).eval(TOKENS[:3]), expected) < gpu.bound
            assert device.used_bytes - before <= mebibytes << 20
        del model


@few
def test_experts_are_not_streamed_if_the_host_lacks_room_for_two_copies(gpu, family, tmp_path, monkeypatch):
    path = with_experts(family("qwen3moe").path, tmp_path / "m.gguf", 32, 2, hidden=102)
    # Each layer's experts are 2.4 MiB in the file. Those on the GPU count too if it has the host's memory.
    apart = not open_unit(gpu.name).shares_memory
    for mebibytes, layers, streams in ((24, 2, True), (16, 2, False), (18, 1, True), (14, 1, apart)):
        monkeypatch.setattr(memory, "available_memory", lambda free=mebibytes << 20: free)
        assert ("streams" in Model(path, device=gpu.id, cpu_moe=layers).device) == streams


@unemulated
@pytest.mark.parametrize(
    ("flags", "layers"), [("--cpu-moe", 2), ("-ncmoe 1", 1), ("--gpu-bytes 4MiB", 2), ("--gpu-bytes 1G", 0)]
)
def test_the_flags_reach_the_model(gpu, family, tmp_path, capsys, flags, layers):
    path = with_experts(family("qwen3moe").path, tmp_path / "m.gguf", 32, 2, hidden=102)
    main(["bench", "-m", str(path), *f"-dev {gpu.id} -p 0 -n 1 -r 1 -o json --profile {flags}".split()])
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["n_gpu_layers"], row["n_cpu_moe"]) == (2, layers)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [("gpu_bytes", 0, ValueError), ("gpu_bytes", "8G", TypeError), ("cpu_moe", -1, ValueError)],
)
def test_a_bad_value_is_named(tiny_file, name, value, kind):
    with pytest.raises(kind, match=name):
        Model(tiny_file, **{name: value})

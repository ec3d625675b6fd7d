"""Draft heads on each GPU back end, wholly there and split with the CPU."""

import numpy as np
import pytest
from draft_heads import head_logits, record_policies, write_assistant, write_with_head
from reference import error
from units import GPUS, device_of

from llamacore import Model

TOKENS = np.random.default_rng(0).integers(5, 256, 60).tolist()
REPLY = {"max_tokens": 24, "ignore_eos": True, "seed": 1, "logprobs": 1, "temperature": 0.1}
DRIVERS = list({device.split(":")[0]: name for name, (device, _) in reversed(GPUS.items())}.values())
BOUND = 2**-7  # as for whole models


@pytest.fixture(params=DRIVERS)
def device(request, monkeypatch):
    monkeypatch.setenv("LLAMACORE_KERNELS", "auto" if request.param == "cuda" else "portable")
    monkeypatch.setenv("LLAMACORE_GEMM", "own")
    return device_of(request.param).id


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "qwen4exp"])
def test_a_head_drafts_as_on_the_cpu_and_changes_no_token(family, device, tmp_path, monkeypatch, name):
    if name == "gemma4":
        path, head = family(name).path, write_assistant(tmp_path / "assistant", family(name).folder)
    else:
        path, head = write_with_head(name, tmp_path / "small", often_right=name == "qwen35moe"), "auto"
    expected = head_logits(Model(path, draft_head=head, device="cpu"), TOKENS, 2, vocabulary=256)[1]
    for layers in (None, 2):
        model = Model(path, draft_head=head, device=device, gpu_layers=layers)
        assert error(head_logits(model, TOKENS, 2, vocabulary=256)[1], expected) < BOUND
    model, policies = Model(path, draft_head=head, device=device), record_policies(monkeypatch)
    assert model.generate(TOKENS[:9], **REPLY) == model.generate(TOKENS[:9], draft=None, **REPLY)
    assert policies[0].drafted > policies[0].accepted >= (name == "qwen35moe")

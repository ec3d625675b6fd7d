"""DRY, XTC and Mirostat against llama.cpp's samplers, wherever chance plays no part."""

import ctypes

import numpy as np
import pytest
from reference import log_softmax
from vocabularies import bpe, write_gguf

from llamacore import Sampler, Tokenizer

llama_cpp = pytest.importorskip("llama_cpp")

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
# Ids 256 to 259 are "a:", "xy", "yz" and "<end>".
VOCABULARY = bpe(["a :", "x y", "y z"], control=["<end>"], add_bos_token=False)


@pytest.fixture
def owned():
    samplers = []
    yield lambda sampler: samplers.append(sampler) or sampler
    for sampler in samplers:
        llama_cpp.llama_sampler_free(sampler)


def apply(logits, *samplers):
    """The distribution that the samplers leave, and the token that they sampled, if any."""
    data = (llama_cpp.llama_token_data * len(logits))(*((i, logit, 0) for i, logit in enumerate(logits)))
    array = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    for sampler in samplers:
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
    kept, p = array.data[: array.size], np.zeros(len(logits))
    p[[entry.id for entry in kept]] = np.exp(log_softmax(np.array([entry.logit for entry in kept])))
    return p, kept[array.selected].id if array.selected >= 0 else None


@pytest.mark.parametrize("breakers", [(), ("\n", ":", '"', "*"), ("bc",), ("<end>", "yw")])
def test_dry(owned, tmp_path, breakers):
    path = write_gguf(tmp_path / "vocabulary.gguf", VOCABULARY)
    tokenizer, peer = Tokenizer(VOCABULARY), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    spelled = (ctypes.c_char_p * len(breakers))(*(text.encode() for text in breakers))
    rng, logits, penalized = np.random.default_rng(0), np.zeros(len(tokenizer)), 0
    for _ in range(150):
        phrases = [rng.choice([*b"abcw:\n", 256, 257, 258, 259], rng.integers(1, 5)).tolist() for _ in "abc"]
        history = [token for i in rng.integers(0, 3, 12) for token in phrases[i]]
        allowed, last_n = int(rng.integers(0, 4)), int(rng.choice([0, 3, 10, 64]))
        theirs = owned(
            llama_cpp.llama_sampler_init_dry(vocabulary, 0.8, 1.1, allowed, last_n, spelled, len(breakers))
        )
        for token in history:
            llama_cpp.llama_sampler_accept(theirs, token)
        ours = Sampler(
            **OFF,
            dry_multiplier=0.8,
            dry_base=1.1,
            dry_allowed_length=allowed,
            dry_penalty_last_n=last_n,
            dry_sequence_breakers=breakers,
        ).probabilities(logits, history, tokenizer=tokenizer)
        case = f"{history=} {allowed=} {last_n=}"
        np.testing.assert_allclose(ours, apply(logits, theirs)[0], rtol=1e-4, atol=1e-37, err_msg=case)
        penalized += ours.min() < ours.max()
    assert penalized > 30


@pytest.mark.parametrize("threshold", [0.001, 0.02, 0.1, 0.3, 0.6])
def test_xtc(owned, threshold):
    theirs = owned(llama_cpp.llama_sampler_init_xtc(1, threshold, 0, 0))
    ours = Sampler(**OFF, xtc_probability=1, xtc_threshold=threshold)
    for logits in np.float32(np.random.default_rng(0).normal(0, 2, (30, 40))):
        np.testing.assert_allclose(ours.probabilities(logits), apply(logits, theirs)[0], rtol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [0.5, 2, 3.5, 5])
def test_mirostat_before_and_after_a_draw(owned, version, tau):
    fields = {"mirostat": version, "mirostat_tau": tau, "mirostat_eta": 0.5}
    for first, second in np.float32(np.random.default_rng(0).normal(0, 2, (10, 2, 500))):
        theirs = (
            owned(llama_cpp.llama_sampler_init_temp(Sampler.temperature)),
            owned(
                llama_cpp.llama_sampler_init_mirostat(500, 0, tau, 0.5, 100)
                if version == 1
                else llama_cpp.llama_sampler_init_mirostat_v2(0, tau, 0.5)
            ),
        )
        expected, token = apply(first, *theirs)
        np.testing.assert_allclose(Sampler(**fields).probabilities(first), expected, rtol=1e-5)
        states = (Sampler(**fields, seed=seed).start() for seed in range(100_000))
        state = next(state for state in states if state.sample(first) == token)
        np.testing.assert_allclose(state.probabilities(second), apply(second, *theirs)[0], rtol=1e-5)

"""Draft heads compute what transformers' layers compute."""

import shutil

import numpy as np
import pytest
from draft_heads import FAMILIES, add_head, head_logits, write_assistant
from families import load, weights_of, write_checkpoint
from reference import error, rms_norm

from llamacore import Model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BOUND = 2**-9  # as for a model's logits: the KV cache is float16
TOKENS = np.random.default_rng(0).integers(5, 256, 53).tolist()


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_head_in_the_file(family, tmp_path, name):
    tokens = family(name).tokens  # at which no router of the model comes close to a tie
    folder = write_checkpoint(name, tmp_path / "small")
    model = load(name, shutil.copytree(folder, tmp_path / "plain"))
    layout, weights = add_head(name, folder), weights_of(folder)
    drafts, logits = head_logits(Model(folder, quantize="F32"), tokens)

    body, offset = model.model, name.startswith("qwen")
    parts = layout.projection, *layout.norms
    projection, embedding_norm, state_norm, last_norm = (weights[f"{part}.weight"] for part in parts)
    states = body(torch.tensor([tokens[:-1]])).last_hidden_state[0].numpy()
    states = np.vstack([np.zeros_like(states[0]), states])

    # The model becomes its head.
    body.layers = torch.nn.ModuleList(body.layers[index] for index in layout.layers)
    if kinds := getattr(model.config, "layer_types", None):
        model.config.layer_types = [kinds[index] for index in layout.layers]
    for parameter in body.layers.parameters():
        parameter *= -1 if parameter.ndim > 1 else 1
    norm = body.norm_f if name.startswith("nemotron") else body.norm
    norm.weight[:], epsilon = torch.tensor(last_norm), norm.eps if offset else norm.variance_epsilon
    for count in range(3):
        embeddings = body.get_input_embeddings().weight[tokens + drafts[:count]].numpy()
        halves = (
            rms_norm(embeddings, embedding_norm + offset, epsilon),
            rms_norm(states, state_norm + offset, epsilon),
        )
        inputs = torch.tensor(np.float32(np.hstack(halves) @ projection.T))[None]
        state = body(inputs_embeds=inputs, use_cache=False).last_hidden_state[0, -1]
        assert error(logits[count], model.lm_head(state).numpy()) < BOUND
        states = np.vstack([states, state.numpy()])
    assert drafts == logits.argmax(1).tolist()


@torch.no_grad()
def test_a_head_with_several_residual_streams(family, tmp_path):
    tokens, folder = family("qwen4exp").tokens, write_checkpoint("qwen4exp", tmp_path / "small")
    model = load("qwen4exp", shutil.copytree(folder, tmp_path / "plain"))
    layout, weights = add_head("qwen4exp", folder), weights_of(folder)
    drafts, logits = head_logits(Model(folder, quantize="F32"), tokens)

    body, config, mixed = model.model, model.config, []
    shape = -1, config.hc_count, config.hidden_size
    body.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: mixed.append(given[0].numpy()))
    body(torch.tensor([tokens[:-1]]))
    states = np.insert(mixed[-1].reshape(shape), 0, 0, axis=0)

    def projected(half, rows):
        norm = weights[f"mtp.pre_fc_norm_{half}.weight"].reshape(rows.shape[1:]) + 1
        return rms_norm(rows, norm, config.rms_norm_eps) @ weights[f"mtp.fc_{half}.weight"].T

    # The model becomes its head.
    body.layers = torch.nn.ModuleList(body.layers[index] for index in layout.layers)
    config.layer_types = [config.layer_types[index] for index in layout.layers]
    for parameter in [*body.layers.parameters(), *body.hyper_connection_mixer.parameters()]:
        parameter *= -1 if parameter.ndim > 1 else 1
    inputs = []
    body.layers[0].register_forward_pre_hook(lambda _, given: (inputs[-1].view_as(given[0]), *given[1:]))
    for count in range(3):
        ids = tokens + drafts[:count]
        embeddings = body.get_input_embeddings().weight[ids].numpy()[:, None]
        inputs.append(
            torch.tensor(np.float32(projected("embedding", embeddings) + projected("hidden", states)))
        )
        assert error(logits[count], model(torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()) < BOUND
        states = np.vstack([states, mixed[-1].reshape(shape)[-1:]])


@pytest.mark.parametrize("name", ["gemma4", "gemma4-moe"])
@torch.no_grad()
def test_gemma_4s_assistant(family, tmp_path, name):
    case = family(name)
    path = write_assistant(tmp_path / "assistant", case.folder)
    drafts, logits = head_logits(Model(case.path, draft_head=path), TOKENS)

    model, assistant = load(name, case.folder), load(name, tmp_path / "assistant")
    seen = model.model(torch.tensor([TOKENS[:-1]]), return_shared_kv_states=True)
    cache, state = dict(seen.shared_kv_states), seen.last_hidden_state[:, -1:]
    window = model.config.sliding_window
    cache["sliding_attention"] = tuple(each[:, :, -window:] for each in cache["sliding_attention"])
    for token, ours in zip([TOKENS[-1], *drafts[:-1]], logits, strict=True):
        inputs = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], -1)
        position = torch.tensor([[len(TOKENS) - 1]])
        out = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=cache)
        assert error(ours, out.logits[0, 0].numpy()) < BOUND
        state = out.last_hidden_state

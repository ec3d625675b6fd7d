"""llama-server's `/props` and `/apply-template`."""

import dataclasses
from functools import partial

from llamacore import Model, Sampler, __version__
from llamacore.server.body import Json
from llamacore.server.chat import ChatBody
from llamacore.server.exchange import Emit
from llamacore.server.logprobs import spelling
from llamacore.server.service import Service, in_turn

_PARAMS = [field.name for field in dataclasses.fields(Sampler) if field.name != "logit_bias"]


def props(service: Service) -> Json:
    """`model_path` is only the model's name: a client need not know the server's folders."""
    model, tokenizer = service.model, service.model.tokenizer

    def spell(token: int | None) -> str:
        return "" if token is None else spelling(tokenizer.piece(token, special=True))

    return {
        "default_generation_settings": {
            "params": sampling_params(model, service.defaults),
            "n_ctx": model.context_size,
        },
        "total_slots": service.limits.queue,
        "model_alias": service.name,
        "model_path": service.name,
        "modalities": {"vision": model.takes_images, "audio": False},
        "chat_template": tokenizer.template_source(),
        "bos_token": spell(tokenizer.bos),
        "eos_token": spell(tokenizer.eos),
        "build_info": f"llamacore {__version__}",
    }


def sampling_params(model: Model, options: Json) -> Json:
    """The settings that apply under these options of `generate`, spelled as a request's fields."""
    sampler = options.get("sampler") or Sampler()
    given = {
        name: value for name in _PARAMS if (value := getattr(sampler, name)) is not getattr(Sampler, name)
    }
    layers = dict(model.recommended_sampling) | given | options
    params = {name: layers.get(name, getattr(Sampler, name)) for name in _PARAMS}
    length = -1 if options.get("max_tokens") is None else options["max_tokens"]
    return params | {
        "seed": -1 if params["seed"] is None else params["seed"],
        "n_predict": length,
        "max_tokens": length,
        "ignore_eos": bool(options.get("ignore_eos")),
    }


class TemplateBody(ChatBody):
    def options(self, service: Service) -> Json:
        """Unlike a reply, a prompt may end without the generation prompt."""
        return ChatBody.options(self.model_copy(update={"add_generation_prompt": None}), service)


async def apply_template(service: Service, body: TemplateBody, emit: Emit) -> Json:
    options = body.options(service)
    variables = dict(options.get("template_variables") or {})
    if options.get("thinking") is not None:
        variables["thinking"] = options["thinking"]
    render = partial(
        service.model.tokenizer.render,
        body.messages,
        tools=None if options.get("tool_choice") == "none" else options.get("tools"),
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=body.continue_final_message,
        **variables,
    )
    return {"prompt": await in_turn(service.tokenizing, render)}

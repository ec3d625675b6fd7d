"""A prompt and its options, checked and resolved against a model before any work starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.arguments import integer, token_ids
from llamacore.errors import ContextOverflowError
from llamacore.runtime.drafts import Drafter, ModelDrafter, TextDrafter
from llamacore.runtime.state import Shape
from llamacore.sampler import FIELDS, Sampler
from llamacore.text.replies import plan
from llamacore.text.replies.detokenizer import Detokenizer
from llamacore.text.templates.messages import Message

if TYPE_CHECKING:
    from llamacore.model import Model
    from llamacore.text.replies.reply import Reply

Tokens: TypeAlias = "Sequence[int] | NDArray[np.integer[Any]]"
Prompt: TypeAlias = "str | Tokens | Sequence[Message]"

_OPTIONS = (
    "max_tokens",
    "sampler",
    "stop",
    "ignore_eos",
    "parse_special",
    "logprobs",
    "draft",
    "lora",
    *plan.OPTIONS,
)


class CheckedRequest:
    def __init__(self, model: Model, prompt: Prompt, options: Mapping[str, Any]) -> None:
        if unknown := [name for name in options if name not in _OPTIONS and name not in FIELDS]:
            raise TypeError(
                f"unknown option {unknown[0]!r}; the options are {', '.join((*_OPTIONS, *FIELDS))}"
            )
        model._check_generates()
        tokenizer = model.tokenizer
        self.lora = model._adapters.get(options.get("lora"))
        self._plan = plan.ReplyPlan(tokenizer, options, is_chat=_is_chat(prompt))
        self.prompt = encode_prompt(model, prompt, options.get("parse_special"), self._plan.variables)
        self.guide = self._plan.matcher(self.prompt)
        self.schema = options.get("schema")

        limit = options.get("max_tokens")
        self.max_tokens = None if limit is None else integer("max_tokens", limit, 0)
        count = options.get("logprobs")
        self.logprobs = None if count is None else integer("logprobs", count, 0, model.vocab_size)
        self._draft = options.get("draft", "auto")
        self._shared_ids = _check_draft(model, self._draft)
        if self._draft == "auto" and model._engine.traits.on_gpu:
            self._draft = None  # checking guesses takes other kernels there, which could change the text

        stop = options.get("stop")
        if not isinstance(stop, Iterable | None):
            raise TypeError(f"stop must be a str or a sequence of them, not {stop!r}")
        stops = () if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        # The first word of a reply, or of a text with nothing before it, has no space in front.
        opens_text = _is_chat(prompt) or self.prompt == [tokenizer.bos]
        strips = opens_text and self._plan.answer is None
        self.text = Detokenizer(tokenizer, stops, strip_prefix_space=strips, shown=self._plan.shown)

        # An embedding table is often padded beyond the vocabulary, with rows that spell nothing.
        banned = {*tokenizer.suppressed_tokens, *range(len(tokenizer), model.vocab_size)}
        if options.get("ignore_eos"):
            if self.guide:
                raise ValueError(
                    "ignore_eos cannot take effect with a constraint or tools, which end the reply"
                )
            banned |= tokenizer.end_tokens
        # A control token adds no text, so a stop string that spells one has to match by id.
        spelled = (tokenizer.encode(stop, add_special=False) for stop in stops)
        self.end_tokens = tokenizer.end_tokens | {
            ids[0] for ids in spelled if len(ids) == 1 and not tokenizer.piece(ids[0])
        }
        settings = _sampler(options)._settings(model._recommended, tokenizer)
        token_ids("logit_bias", [token for token, _ in settings.logit_bias], model.vocab_size)
        settings.logit_bias += [(token, -math.inf) for token in banned if token < model.vocab_size]
        settings.end_tokens = list(self.end_tokens)
        self.seed, self._settings = settings.seed, settings

    def check_fits(self, size: int) -> None:
        if len(self.prompt) > size:
            raise ContextOverflowError(
                f"the prompt has {len(self.prompt)} tokens, and the context holds {size}. "
                "Shorten the prompt, or use a larger context"
            )

    def reply(self) -> Reply | None:
        return self._plan.reply(self.prompt, self.seed)

    def draws(self) -> _core.Draws:
        return _core.Draws(_core.Sampler(self._settings, self.prompt), self.logprobs)

    def drafter(self, shape: Shape) -> Drafter | None:
        if self._draft is None:
            return None
        return (
            TextDrafter()
            if self._draft == "auto"
            else ModelDrafter(self._draft._engine, shape, self._shared_ids)
        )


def _check_draft(model: Model, draft: Any) -> int:
    """Returns the number of ids that a draft model shares with `model`."""
    if draft is None or (isinstance(draft, str) and draft == "auto"):
        return 0
    if not hasattr(draft, "_engine"):
        raise (ValueError if isinstance(draft, str) else TypeError)(
            f"draft must be 'auto', None or a Model, not {draft!r}"
        )
    if draft._engine.closed:
        raise ValueError("the draft model is closed")
    draft._check_generates()
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (model, draft))
    shared = min(len(ours), len(theirs), model.vocab_size, draft.vocab_size)
    if shared == 0 or ours[:shared] != theirs[:shared]:
        raise ValueError(
            f"the draft model {draft.path} has another vocabulary than {model.path}. "
            "Use a smaller model of the same family"
        )
    return int(shared)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def encode_prompt(
    model: Model, prompt: Any, parse_special: bool | None, variables: Mapping[str, Any] | None = None
) -> list[int]:
    if isinstance(prompt, str):
        tokenizer = model.tokenizer
        ids = tokenizer.encode(prompt, parse_special=parse_special is None or parse_special)
        if not ids and tokenizer.bos is not None:
            ids = [tokenizer.bos]
    elif parse_special:
        raise ValueError("parse_special applies only to a text prompt: in messages, control tokens stay text")
    else:
        ids = model.tokenizer.encode_chat(prompt, **variables or {}) if _is_chat(prompt) else prompt
    try:
        ids = token_ids("the prompt", ids, model.vocab_size)
    except TypeError as error:
        raise TypeError(f"a prompt is one str, a list of messages, or token ids; {error}") from None
    if not ids:
        raise ValueError("the prompt is empty, so there is nothing to continue")
    return ids


def _sampler(options: Mapping[str, Any]) -> Sampler:
    sampler = options.get("sampler")
    if not isinstance(sampler, Sampler | None):
        raise TypeError(f"sampler must be a Sampler, not {sampler!r}")
    return dataclasses.replace(
        sampler or Sampler(), **{name: options[name] for name in FIELDS if name in options}
    )

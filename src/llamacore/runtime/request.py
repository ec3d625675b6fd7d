"""A prompt and its options, checked and resolved against a model before any work starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from llamacore import _core
from llamacore.arguments import integer, one_of, switch, token_ids, unboxed
from llamacore.errors import ContextOverflowError
from llamacore.images.rows import ImageRow, tiles_in, without_rows
from llamacore.runtime.chat_window import Fitted
from llamacore.runtime.draft_model import drafters
from llamacore.runtime.jobs import Decoding
from llamacore.runtime.loaded import Runtime
from llamacore.runtime.logprobs import PromptScores
from llamacore.runtime.options import check_options
from llamacore.runtime.sequence import SequenceState
from llamacore.sampler import FIELDS, Sampler
from llamacore.text.infill import Infill, infill
from llamacore.text.replies import plan
from llamacore.text.replies.detokenizer import Detokenizer, Stops
from llamacore.text.replies.reply import Reply
from llamacore.text.templates.chat_template import continued_key
from llamacore.text.templates.messages import Message, normalize_messages
from llamacore.text.tools import implementations

Tokens: TypeAlias = "Sequence[int] | NDArray[np.integer[Any]]"
Prompt: TypeAlias = "str | Tokens | Sequence[Message]"
# A chat's prompt for some template variables, in at most some number of tokens.
Fit: TypeAlias = Callable[[Mapping[str, Any], int], Fitted]

_LONGEST_SPELLING = 1024  # of a control token, in characters


class CheckedRequest:
    """`context` is the state of the Context or Chat that it runs in, if any. A chat passes `fit` too.

    `size` replaces the context's, for a prompt that is only counted.
    """

    def __init__(
        self,
        runtime: Runtime,
        prompt: Prompt,
        options: Mapping[str, Any],
        context: SequenceState | None = None,
        fit: Fit | None = None,
        size: int | None = None,
    ) -> None:
        check_options(options)
        runtime.check_generates()
        prompt, parse_special = unboxed(prompt), switch("parse_special", options.get("parse_special"))
        self._runtime, tokenizer, chat = runtime, runtime.tokenizer, is_chat(prompt)
        self.lora = runtime.loras.get(options.get("lora"))
        self.salt = options.get("cache_salt")
        if not isinstance(self.salt, str | None):
            raise TypeError(f"cache_salt must be a str, not {type(self.salt).__name__}")
        limit = options.get("max_tokens")
        self.max_tokens = None if limit is None else integer("max_tokens", limit, 0)
        self._logprobs, self._prompt_logprobs = (
            None if (count := options.get(name)) is None else integer(name, count, 0, runtime.vocab_size)
            for name in ("logprobs", "prompt_logprobs")
        )
        self.overflow = _overflow(options.get("overflow"), None if chat else context)

        self.processor = options.get("logits_processor")
        if not (self.processor is None or callable(self.processor)):
            raise TypeError(f"logits_processor must be a function f(tokens, logits), not {self.processor!r}")
        self.drafter = drafters(runtime, options.get("draft", "auto"), with_head=self.processor is None)

        if isinstance(options.get("tools"), Iterator):  # it is read more than once
            options = {**options, "tools": list(options["tools"])}
        continued = _continued(prompt, options)
        self._plan = plan.ReplyPlan(tokenizer, options, is_chat=chat, continued=continued)
        self.functions = implementations(options.get("tools"))
        variables = self._plan.variables | ({"continue_final_message": True} if continued else {})
        size = size or (context.config.size if context else runtime.context_size)
        encode = partial(encode_prompt, runtime, prompt, parse_special, variables, salt=self.salt)
        self.refit = partial(fit, variables) if fit else None
        self.forgotten = 0
        ends = tokenizer.end_tokens
        if options.get("suffix") is not None:
            self.prompt, more_ends = _infill(runtime, prompt, options, size)
            ends |= more_ends
        elif self.refit and not parse_special:
            ids, self.forgotten = self.refit(size)
            self.prompt = positions("the prompt", ids, runtime)
        elif context and context.tokens and self.overflow == "shift":
            self.prompt = _extending(runtime, prompt, encode, context)
        else:
            self.prompt = encode(size)
        self.matcher = self._plan.matcher(self.prompt)
        self.schema = options.get("schema")

        stop = options.get("stop")
        if not isinstance(stop, Iterable | None):
            raise TypeError(f"stop must be a str or a sequence of them, not {stop!r}")
        self._stops = stops = () if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        Stops(stops)  # checks them
        # The first word of a reply, or of a text with nothing before it, has no space in front.
        opens = not continued if chat else self.prompt == [tokenizer.bos]
        strips = opens and self._plan.answer is None
        on_all = () if self._plan.is_read else stops  # a reply that is read has them on its answer alone
        spaced = strips and chat and tokenizer._template.chosen(tools=False).spaces_replies
        self.text = Detokenizer(
            tokenizer, on_all, strip_prefix_space=strips, strip_space=spaced, shown=self._plan.shown
        )
        # A control token adds no text, so a stop string that spells one has to match by id.
        spelled = ((tokenizer.encode(stop[:_LONGEST_SPELLING], add_special=False), stop) for stop in stops)
        self.stop_tokens = {
            ids[0]: stop for ids, stop in spelled if len(ids) == 1 and not tokenizer.piece(ids[0])
        }
        self.end_tokens = ends.union(self.stop_tokens)
        self._settings = self._sampler_settings(options)
        self.seed = self._settings.seed

    def reply(self) -> Reply | None:
        return self._plan.reply(self.prompt, self.seed, self._stops) if self._plan.is_read else None

    def decoding(self) -> Decoding:
        samples = _core.SampleStream(_core.Sampler(self._settings, without_rows(self.prompt)), self._logprobs)
        seconds = dict.fromkeys(("prefill", "decode", "sampling"), 0.0)
        scores = None if self._prompt_logprobs is None else PromptScores(self.prompt, self._prompt_logprobs)
        return Decoding(samples, self.matcher, None if self._logprobs is None else [], scores, seconds)

    def _sampler_settings(self, options: Mapping[str, Any]) -> _core.SamplerSettings:
        tokenizer, vocab_size = self._runtime.tokenizer, self._runtime.vocab_size
        # An embedding table is often padded beyond the vocabulary, with rows that spell nothing.
        banned = {*tokenizer.suppressed_tokens, *range(len(tokenizer), vocab_size)}
        if switch("ignore_eos", options.get("ignore_eos")):
            if self._plan.constrains:
                raise ValueError(
                    "ignore_eos cannot take effect with a constraint or tools, which end the reply"
                )
            banned |= tokenizer.end_tokens
        sampler = options.get("sampler")
        if not isinstance(sampler, Sampler | None):
            raise TypeError(f"sampler must be a Sampler, not {sampler!r}")
        fields = {name: options[name] for name in FIELDS if name in options}
        sampler = dataclasses.replace(sampler or Sampler(), **fields)
        settings = sampler._settings(self._runtime.recommended, tokenizer)
        token_ids("logit_bias", [token for token, _ in settings.logit_bias], vocab_size)
        settings.logit_bias += [(token, -math.inf) for token in banned if token < vocab_size]
        settings.end_tokens = list(self.end_tokens)
        return settings


def _overflow(option: Any, context: SequenceState | None) -> str:
    """What the reply does at the context's end: "stop", "shift" or "error"."""
    if option is not None:
        return str(one_of("overflow", option, ("stop", "shift")))
    return "stop" if context is None else "shift" if context.shifts else "error"


def is_chat(prompt: Any) -> TypeGuard[Sequence[Message]]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _continued(prompt: Any, options: Mapping[str, Any]) -> str | None:
    """The part of the last message that the reply continues: "answer", "reasoning", or none."""
    if not switch("continue_final_message", options.get("continue_final_message")):
        return None
    if not is_chat(prompt):
        raise ValueError("continue_final_message needs a list of messages; a text is always continued")
    return "answer" if continued_key(normalize_messages(prompt)[-1]) == "content" else "reasoning"


def _infill(runtime: Runtime, prefix: Prompt, options: Mapping[str, Any], size: int) -> Infill:
    if not isinstance(suffix := options["suffix"], str):
        raise TypeError(f"suffix must be a str, not {type(suffix).__name__}")
    if not isinstance(prefix, str):
        raise ValueError("suffix needs a text as the prompt, and not messages or token ids")
    try:
        found = infill(
            runtime.tokenizer, runtime.metadata, prefix, suffix, bool(options.get("parse_special")), size
        )
    except ContextOverflowError:
        raise _too_long(f"more than {size}", size) from None
    return found._replace(tokens=encode_prompt(runtime, found.tokens, None, {}, size))


def _extending(
    runtime: Runtime, prompt: Prompt, encode: Callable[[int | None], list[int]], context: SequenceState
) -> list[int]:
    """A prompt may be longer than a context that shifts, if it starts with all of the context's tokens."""
    known, size = context.tokens, context.config.size
    try:
        ids = encode(len(known) + size)
    except ContextOverflowError:
        if isinstance(prompt, str):  # a huge text that starts otherwise is refused without being encoded
            start = runtime.tokenizer.encode(prompt[:4096])
            if any(ours != theirs for ours, theirs in zip(start[: len(start) // 2], known, strict=False)):
                raise _too_long(f"more than {size}", size) from None
        ids = encode(None)
    if len(ids) > size and ids[: len(known)] != known:
        raise _too_long(len(ids), size)
    return ids


def encode_prompt(
    runtime: Runtime,
    prompt: Any,
    parse_special: bool | None,
    variables: Mapping[str, Any],
    limit: int | None,
    salt: str | None = None,
) -> list[int]:
    """A text past `limit` tokens is refused without being encoded whole."""
    prompt = unboxed(prompt)
    try:
        if isinstance(prompt, str):
            tokenizer = runtime.tokenizer
            ids = tokenizer.encode(prompt, parse_special=parse_special is None or parse_special, limit=limit)
            if not ids and tokenizer.bos is not None:
                ids = [tokenizer.bos]
        elif parse_special:
            raise ValueError(
                "parse_special applies only to a text prompt: in messages, control tokens stay text"
            )
        else:
            ids = (
                runtime.tokenizer.encode_chat(runtime.images.attach(prompt, salt), limit=limit, **variables)
                if is_chat(prompt)
                else prompt
            )
    except ContextOverflowError:
        raise _too_long(f"more than {limit}", limit) from None
    try:
        ids = positions("the prompt", ids, runtime)
    except TypeError as error:
        raise TypeError(f"a prompt is one str, a list of messages, or token ids; {error}") from None
    if limit is not None and len(ids) > limit:
        raise _too_long(len(ids), limit)
    if not ids:
        raise ValueError("the prompt is empty, so there is nothing to continue")
    return ids


def positions(name: str, tokens: Any, runtime: Runtime) -> list[int]:
    """Token ids, among which a list may have the rows of images, as `Context.tokens` does."""
    if not isinstance(tokens, list | tuple) or ImageRow not in set(map(type, tokens)):
        return token_ids(name, tokens, runtime.vocab_size)
    ids = token_ids(name, [0 if isinstance(each, ImageRow) else each for each in tokens], runtime.vocab_size)
    for at, tile in tiles_in(tokens):
        if tile.model != runtime.fingerprints[0]:
            raise ValueError(f"{name} has the rows of an image that another model encoded")
        ids[at : at + tile.count] = tile.rows()
    if ids != list(tokens):
        raise ValueError(f"{name} has only some of an image's rows")
    return ids


def _too_long(length: object, size: int | None) -> ContextOverflowError:
    return ContextOverflowError(
        f"the prompt has {length} tokens, and the context holds {size}. "
        "Shorten the prompt, or use a larger context"
    )

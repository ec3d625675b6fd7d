"""llama-server's `/completion` and `/infill`."""

import asyncio
import re
import time
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llamacore import Completion, Text, Token
from llamacore.server.body import Fields, Json, Strings
from llamacore.server.completions import Prompts, text_options
from llamacore.server.errors import ApiError
from llamacore.server.exchange import Answer, Emit
from llamacore.server.generation import check_count
from llamacore.server.logprobs import native_logprobs
from llamacore.server.options import MOST_ALTERNATIVES, Options
from llamacore.server.props import sampling_params
from llamacore.server.runner import Piece, Reply, run
from llamacore.server.service import Service

# llama-server's samplers in the library's order, each with the options that switch it off.
_STAGES: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}


class _NativeFields(Options):
    neutral: ClassVar[Json] = Options.neutral | {"n_cmpl": 1}
    hints: ClassVar[set[str]] = Options.hints | {"t_max_prompt_ms"}

    n_probs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] = 0
    n_indent: Annotated[int, Field(ge=0, le=1024)] = 0
    t_max_predict_ms: float = 0
    samplers: Strings | None = None
    return_tokens: bool = False
    response_fields: Annotated[Strings, Field(max_length=256)] | None = None

    def options(self, service: Service) -> Json:
        return text_options(super().options(service)) | self._stages() | {"logprobs": self.n_probs or None}

    def _stages(self) -> Json:
        """Those that `samplers` leaves out are off. Editors ask for "infill", a heuristic that we lack."""
        if self.samplers is None:
            return {}
        wanted = [name for name in self.samplers if name != "infill"]
        if wanted != [name for name in _STAGES if name in wanted]:
            raise ApiError(f"samplers may name only these, in this order: {', '.join(_STAGES)}", "samplers")
        return {name: off for stage in _STAGES if stage not in wanted for name, off in _STAGES[stage].items()}


class CompletionBody(_NativeFields):
    prompt: Prompts


class _File(Fields):
    hints: ClassVar[set[str]] = {"time"}

    filename: str = ""
    text: str


class InfillBody(_NativeFields):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[_File] = Field(default_factory=list, max_length=2048)
    prompt: str = ""  # the start of the middle


async def complete(service: Service, body: CompletionBody, emit: Emit) -> Answer:
    return await _answer(service, body, body.prompt, body.options(service), emit)


async def infill(service: Service, body: InfillBody, emit: Emit) -> Answer:
    files = "".join(f"{each.filename}\n{each.text}\n\n".removeprefix("\n") for each in body.input_extra)
    prefix = files + body.input_prefix + body.prompt
    return await _answer(service, body, [prefix], body.options(service) | {"suffix": body.input_suffix}, emit)


class _Output:
    """A reply so far. It is cut before a line that is indented less than `n_indent`, or begins too late."""

    def __init__(self, body: _NativeFields, *, is_cut: bool) -> None:
        self.pieces: list[str] = []
        self.tokens: list[Token] = []
        self.is_cut = is_cut
        self._indent, self._seconds = body.n_indent, body.t_max_predict_ms / 1000
        self._start = 0.0
        self._held = ""  # a newline and the indentation so far

    def add(self, piece: Piece | None, tokens: list[Token]) -> str:
        """Returns the text that has become certain."""
        text, self._held = self._held, ""
        if isinstance(piece, Text):
            text = self._whole_lines(text + piece.text)
        self.pieces.append(text)
        self.tokens += tokens
        return text

    def _whole_lines(self, text: str) -> str:
        self._start = self._start or time.perf_counter()
        if "\n" in text and 0 < self._seconds < time.perf_counter() - self._start:
            self.is_cut = True
            return text[: text.index("\n") + 1]
        if not (line := self._indent and re.search(rf"\n[ \t]{{0,{self._indent - 1}}}(\S|\Z)", text)):
            return text
        if line[1]:
            self.is_cut = True
            return text[: line.start() + 1]
        self._held = line[0]
        return text[: line.start()]


async def _answer(
    service: Service, body: _NativeFields, prompts: list[Any], options: Json, emit: Emit
) -> Answer:
    check_count(service, body, len(prompts))
    settings, tokenizer = sampling_params(service.model, options), service.model.tokenizer
    only_caches = options.get("max_tokens") == 0
    if only_caches:  # for no tokens, the library would not compute the prompt
        options = options | {"max_tokens": 1}
    outputs = [_Output(body, is_cut=only_caches) for _ in range(len(prompts) * body.n)]

    def content(index: int, text: str, tokens: list[Token]) -> Json:
        ids = [token.id for token in tokens] if body.stream or body.return_tokens else []
        part = {
            "index": index,
            "content": text,
            "tokens": ids,
            "tokens_predicted": len(outputs[index].tokens),
        }
        if body.n_probs and tokens:
            part["completion_probabilities"] = native_logprobs(tokenizer, tokens)
        return part

    async def listen(index: int, reply: Reply) -> None:
        async for piece, tokens in reply:
            text = outputs[index].add(piece, tokens)
            if body.stream and (text or tokens):
                await emit(
                    content(index, text, tokens) | {"stop": False, "tokens_evaluated": reply.prompt_tokens}
                )
            if outputs[index].is_cut:
                return

    def last(index: int, result: Completion) -> Json:
        output, prompt = outputs[index], prompts[index // body.n]
        text = "".join(output.pieces)
        whole = content(index, "", []) if body.stream else content(index, text, output.tokens)
        whole |= {
            "stop": True,
            "model": service.name,
            "prompt": prompt if isinstance(prompt, str) else tokenizer.decode(prompt, special=True),
            "generation_settings": settings | {"seed": result.seed},
            "has_new_line": "\n" in text,
            **_ending(result, service.model.context_size, is_cut=output.is_cut),
        }
        return _selected(whole, body.response_fields) if body.response_fields else whole

    results = await run(service, prompts, options, n=body.n, listen=None if only_caches else listen)
    answers = await asyncio.to_thread(list, map(last, range(len(results)), results))
    if not body.stream:
        return answers if len(answers) > 1 else answers[0]
    await emit(*answers)
    return None


def _ending(result: Completion, context_size: int, *, is_cut: bool) -> Json:
    usage, timings = result.usage, result.timings
    word = None if is_cut else result.stop_string
    is_limit = is_cut or result.finish_reason == "length"
    is_full = (
        result.finish_reason == "length" and usage.prompt_tokens + usage.completion_tokens >= context_size
    )
    return {
        "stop_type": "limit" if is_limit else "word" if word else "eos",
        "stopping_word": word or "",
        "truncated": is_full or usage.dropped_tokens > 0,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "timings": {
            "cache_n": usage.cached_tokens,
            **_timing(
                "prompt",
                usage.prompt_tokens - usage.cached_tokens,
                timings.prompt_seconds,
                timings.prompt_tokens_per_second,
            ),
            **_timing(
                "predicted",
                usage.completion_tokens,
                timings.generation_seconds,
                timings.generation_tokens_per_second,
            ),
        },
    }


def _timing(name: str, count: int, seconds: float, rate: float) -> Json:
    return {
        f"{name}_n": count,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 / rate if rate else 0.0,
        f"{name}_per_second": rate,
    }


def _selected(answer: Json, paths: list[str]) -> Json:
    """A path such as `timings/prompt_n` becomes a field of that name. One that leads nowhere is left out."""
    selected = {}
    for path in paths:
        value: Any = answer
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected

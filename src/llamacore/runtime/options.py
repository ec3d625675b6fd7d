"""The options of a call, for editors and type checkers, and what to say about a name that is unknown."""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

from llamacore.lora import Lora
from llamacore.runtime.jobs import LogitsProcessor
from llamacore.runtime.loaded import LoadedModel
from llamacore.sampler import Sampler
from llamacore.text.chat_options import ChatOptions

if sys.version_info >= (3, 11):
    from typing import Unpack
else:
    from typing_extensions import Unpack

__all__ = ["GenerateOptions", "Unpack", "check_options", "explaining_unknown_arguments"]

_F = TypeVar("_F", bound=Callable[..., None])


class GenerateOptions(ChatOptions, total=False):
    """The options of `Model.generate`, and of every other call that generates."""

    max_tokens: int | None
    overflow: Literal["stop", "shift"] | None
    stop: str | Iterable[str] | None
    ignore_eos: bool
    parse_special: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    logits_processor: LogitsProcessor | None
    draft: Literal["auto"] | LoadedModel | None
    lora: Lora | None
    cache_salt: str | None
    continue_final_message: bool | None
    suffix: str | None
    schema: object
    regex: str | None
    grammar: str | None
    sampler: Sampler | None
    # Each of these overrides the sampler's field.
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    xtc_probability: float
    xtc_threshold: float
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float
    logit_bias: Mapping[int, float] | None
    seed: int | None


_OPTIONS = GenerateOptions.__annotations__.keys()

# Our names, with those that llama-cpp-python, llama.cpp, transformers and OpenAI's client have for them.
_SYNONYMS = {
    "source": ("model_path", "model", "repo_id", "filename"),
    "context_size": ("n_ctx", "ctx_size"),
    "batch_size": ("n_batch", "n_ubatch"),
    "threads": ("n_threads", "n_threads_batch"),
    "gpu_layers": ("n_gpu_layers",),
    "device": ("main_gpu", "device_map"),
    "weights": ("use_mmap",),
    "mlock": ("use_mlock",),
    "cache_type": ("type_k", "type_v"),
    "chat_template": ("chat_format", "chat_handler"),
    "mmproj": ("clip_model_path",),
    "max_tokens": ("n_predict", "max_new_tokens", "max_completion_tokens"),
    "stop": ("stopping_criteria", "stop_strings"),
    "logprobs": ("top_logprobs",),
    "draft": ("draft_model", "assistant_model"),
    "lora": ("lora_path", "lora_scale", "lora_base"),
    "schema": ("response_format", "json_schema"),
    "tools": ("functions",),
    "tool_choice": ("function_call",),
    "thinking": ("enable_thinking",),
    "temperature": ("temp",),
    "repeat_penalty": ("repetition_penalty",),
    "repeat_last_n": ("last_n_tokens_size",),
    "mirostat": ("mirostat_mode",),
}
_ADVICE = {
    "stream": "model.stream(...) gives the reply in pieces",
    "echo": "a reply never repeats its prompt, and prompt_logprobs gives the prompt's log-probabilities",
    "images": "give them to chat.send, or as parts of a message's content",
    "do_sample": "temperature=0 is greedy, and any other samples",
    "embedding": "leave it out, since model.embed needs no setting",
    "pooling_type": "give pooling to model.embed",
    "logits_all": "leave it out, since logprobs, prompt_logprobs and Context.eval need no setting",
    "flash_attn": "leave it out, since flash attention is always on",
    "vocab_only": "Tokenizer.load(path) opens the vocabulary alone",
    "verbose": "messages go to the logger 'llamacore', and progress=False hides the progress bars",
}


def check_options(names: Iterable[str]) -> None:
    for name in names:
        if name not in _OPTIONS:
            raise TypeError(f"unknown option {name!r}; {_hint(name, _OPTIONS, _SYNONYMS)}")


def explaining_unknown_arguments(constructor: _F) -> _F:
    """For `Model`. A parameter that took any keyword would hide a misspelt one from type checkers."""
    code = constructor.__code__
    known = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(constructor)
    def checked(*arguments: Any, **keywords: Any) -> None:
        for name in keywords:
            if name not in known:
                raise TypeError(f"unknown argument {name!r} of Model; {_hint(name, known, _OPTIONS)}")
        constructor(*arguments, **keywords)

    return cast(_F, checked)


def _hint(name: str, here: Collection[str], elsewhere: Collection[str]) -> str:
    from difflib import get_close_matches

    if name in _ADVICE:
        return _ADVICE[name]
    synonyms = [ours for ours, theirs in _SYNONYMS.items() if name in theirs]
    for ours in synonyms or get_close_matches(name, [*here, *elsewhere], 1, 0.75):
        if ours in here:
            return f"llamacore calls it {ours!r}" if synonyms else f"did you mean {ours!r}?"
        place = f"each call, as in model.generate(prompt, {ours}=...)" if ours in _OPTIONS else "Model"
        return f"give {ours!r} to {place}"
    return f"the known ones are {', '.join(here)}"

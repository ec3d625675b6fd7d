"""Programs are written against these names. After adding to them, run this file to rewrite interface.txt."""

import argparse
import dataclasses
import importlib
import importlib.util
import inspect
import re
import sys
import tempfile
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pydantic
import pytest

import llamacore
from llamacore import cli
from llamacore.server import create_app

PINNED = Path(__file__).with_name("interface.txt")
MODULES = ["llamacore", "llamacore.kernels", "llamacore.langchain", "llamacore.ray", "llamacore.server"]
ABSENT = () if importlib.util.find_spec("langchain_core") else ("llamacore.langchain",)

# The first release's promises, which no rewriting of interface.txt may break. More may stand beside them.
CALLS = {
    "Model": "source, *, quantize=None, revision=None, device='auto', gpu_layers=None, threads=None, "
    "weights='auto', mlock=False, context_size=None, cache_type='f16', cache_bytes=None, batch_size=None, "
    "chat_template=None, progress=None",
    "Model.generate": "prompt, **options",
    "Model.stream": "prompt, **options",
    "Model.agenerate": "prompt, **options",
    "Model.astream": "prompt, **options",
    "Model.generate_many": "prompts, *, return_exceptions=False, **options",
    "Model.chat": "system=None, *, messages=(), tools=()",
    "Model.score": "prompt, continuations",
    "Model.embed": "texts, *, pooling=None, normalize=True, truncate=False",
    "Model.rerank": "query, documents",
    "Request": "prompt, **options",
    "Lora": "path, scale=1.0",
    "Context": "model, *, size=None, cache_type=None, overflow='shift', keep=4",
    "Context.eval": "tokens, *, all_logits=False",
    "Context.truncate": "n",
    "Context.save": "path",
    "Context.load": "model, path",
    "Context.generate": "prompt, **options",
    "Context.stream": "prompt, **options",
    "Sampler": "*, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, typical_p=1.0, repeat_penalty=1.0, "
    "repeat_last_n=64, presence_penalty=0.0, frequency_penalty=0.0, logit_bias=None, seed=None, mirostat=0, "
    "dry_multiplier=0.0, xtc_probability=0.0",
    "Sampler.probabilities": "logits, history=()",
    "Sampler.start": "history=()",
    "SamplerState.sample": "logits",
    "Tokenizer.load": "gguf_path",
    "Tokenizer.encode": "text, *, add_special=True, parse_special=True",
    "Tokenizer.decode": "ids, *, special=False",
    "Tokenizer.render": "messages, *, tools=None, add_generation_prompt=True, **variables",
    "Tokenizer.encode_chat": "messages, *, tools=None, add_generation_prompt=True, **variables",
    "convert": "source, out, *, quantize=None",
    "quantize": "source, out, mix=None, *, imatrix=None",
    "imatrix": "model, text, out",
    "perplexity": "model, text, *, context=512, chunks=None, reference=None",
    "kernels.quantize": "x, format",
    "kernels.dequantize": "raw, format",
    "kernels.matmul": "x, raw, format, *, device='cpu'",
}
ATTRIBUTES = {
    "llamacore": "devices system_info DeviceWarning",
    "model": "metadata architecture context_length vocab_size device threads close __enter__ _repr_html_ "
    "tokenizer.bos tokenizer.eos",
    "stream": "events result close",
    "chat": "send stream asend astream messages context",
    "completion": "text tokens finish_reason seed logprobs tool_calls reasoning parsed timings "
    "usage.prompt_tokens usage.cached_tokens usage.completion_tokens",
    "context": "tokens dropped fork __len__",
    "perplexity": "value error running kl",
}
ERRORS = "ModelFileError UnsupportedModelError ContextOverflowError OutOfMemoryError DeviceError"
COMMANDS = "run chat serve convert quantize imatrix perplexity bench tokenize inspect info"
LOADING = "-m -t -c -b -ngl --ctx-size --n-gpu-layers --mlock --no-mmap -ctk -ctv -fa --verbose"
GENERATING = "-p -f -n -s --temp --top-k --top-p --min-p --repeat-penalty --repeat-last-n --ignore-eos --lora"
FLAGS = {
    "run": f"{LOADING} {GENERATING} --keep",
    "chat": f"{LOADING} {GENERATING}",
    "serve": f"{LOADING} --lora --host --port --api-key",
    "perplexity": f"{LOADING} -f --chunks",
    "imatrix": f"{LOADING} -f --chunks",
    "bench": "-m -p -n -d -t -r -o",
}


def parameters(function):
    """Without annotations, which each version of Python prints in its own way."""
    found = inspect.signature(function).parameters.values()
    return [
        each.replace(annotation=each.empty) for each in found if each.name != "self" and each.name[0] != "_"
    ]


def call_line(name, function):
    return (
        f"{'async ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(parameters(function))}"
    )


def describe(name, thing):
    if not inspect.isclass(thing):
        yield call_line(name, thing) if callable(thing) else name
    elif issubclass(thing, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        # The others come only from the library's own calls, so their constructors are private.
        made = name.endswith((".Chat", "Stream", ".SamplerState", ".Placement", "Options"))
        # pydantic would give a class the fields of its bases, which differ between LangChain's versions.
        is_pydantic = issubclass(thing, pydantic.BaseModel)
        yield name if made else call_line(name, thing.__init__ if is_pydantic else thing)
        fields = (
            [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        protocols = {"__call__", "__len__", "__iter__", "__aiter__", "__enter__", "__aenter__"}
        ours = [base for base in thing.__mro__ if base.__module__.startswith("llamacore")]
        for member in sorted(
            {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
            - {*fields, *(dir(pydantic.BaseModel) if is_pydantic else ())}
        ):
            if member in protocols or not member.startswith("_"):
                value = getattr(thing, member, None)
                yield from describe(f"{name}.{member}", value)


def command_parsers():
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    ) as parse:
        with pytest.raises(SystemExit):
            cli.main([])
        (parser, _), _ = parse.call_args
    (commands,) = (action.choices for action in parser._actions if action.dest == "command")
    return {"": parser} | commands


def interface(model):
    for name in (name for name in MODULES if name not in ABSENT):
        with mock.patch.dict(sys.modules, {"ray": mock.Mock()} if name == "llamacore.ray" else {}):
            module = importlib.import_module(name)
        for member in sorted(module.__all__):
            yield from describe(f"{name}.{member}", getattr(module, member))
    for command, parser in command_parsers().items():
        for action in parser._actions:
            if action.dest not in ("help", "command"):
                default = "" if action.default in (None, argparse.SUPPRESS) else f"= {action.default!r}"
                words = ["$ llamacore", command, *(action.option_strings or [action.dest.upper()]), default]
                yield " ".join(filter(None, words))
    yield from sorted(
        f"{method} {route.path}" for route in create_app(model).routes for method in route.methods
    )


def test_the_interface_is_the_pinned_one(tiny):
    pinned = [line for line in PINNED.read_text().splitlines() if not line.startswith(ABSENT)]
    assert list(interface(tiny)) == pinned, __doc__


def test_type_checkers_see_every_public_name():
    marked = re.findall(r"\b(\w+) as \1\b", Path(llamacore.__file__).read_text())
    assert sorted([*marked, *(name for name in dir(llamacore.errors) if name[0] != "_")]) == llamacore.__all__


@pytest.mark.parametrize("name", CALLS)
def test_promised_arguments(name):
    promised, actual = parameters(eval(f"lambda {CALLS[name]}: 0")), parameters(attrgetter(name)(llamacore))
    assert [each for each in promised if each not in actual] == []
    positional = [each for each in promised if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert actual[: len(positional)] == positional
    assert all(each.default is not each.empty for each in actual if each not in promised)


def test_promised_attributes(tiny):
    things = {
        "llamacore": llamacore,
        "model": tiny,
        "stream": tiny.stream("a", max_tokens=1),
        "chat": tiny.chat(),
        "completion": tiny.generate("a", max_tokens=1),
        "context": llamacore.Context(tiny),
        "perplexity": llamacore.perplexity(tiny, "ab" * 8, context=16),
    }
    for name, attributes in ATTRIBUTES.items():
        attrgetter(*attributes.split())(things[name])
    assert all(issubclass(getattr(llamacore, name), llamacore.LlamacoreError) for name in ERRORS.split())


def test_promised_options_and_their_defaults(tiny):
    defaults = {"sampler": llamacore.Sampler(), "stop": (), "ignore_eos": False, "draft": "auto"}
    nones = [
        "max_tokens",
        "logprobs",
        "schema",
        "regex",
        "grammar",
        "tools",
        "tool_choice",
        "thinking",
        "lora",
    ]
    given = tiny.generate("a", seed=1, parse_special=True, **defaults, **dict.fromkeys(nones))
    assert given == tiny.generate("a", seed=1)


def test_promised_commands_and_flags():
    parsers = command_parsers()
    assert set(COMMANDS.split()) <= set(parsers)
    for command, flags in (FLAGS | {"": "--version"}).items():
        assert set(flags.split()) <= set(parsers[command]._option_string_actions), command


if __name__ == "__main__":
    assert not ABSENT, "install the extra `langchain` first"
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    from tiny_model import TinyModel

    with (
        tempfile.TemporaryDirectory() as folder,
        llamacore.Model(TinyModel().write(f"{folder}/m.gguf")) as model,
    ):
        PINNED.write_text("".join(f"{line}\n" for line in interface(model)))

"""What editors, type checkers and a prompt tell a user who is still finding the names."""

import inspect
import json
import pickle
import re
import subprocess
import sys
import typing

import pytest
from manual import ROOT

import llamacore
from llamacore import Chat, Context, GenerateOptions, Model, Request, Sampler

PROGRAM = """
import llamacore

model = llamacore.Model("model.gguf", context_size=64)
options: llamacore.GenerateOptions = {"max_tokens": 5, "stop": ["."], "draft": model}
model.generate("a", **options)
model.stream([{"role": "user", "content": "a"}], tools=[print], schema=list[int], top_p=1)
model.generate_many(["a", llamacore.Request("b", seed=1)], logits_processor=lambda _, logits: -logits)[0].text
llamacore.Model("model.gguf", n_ctx=64)  # wrong
model.generate("a", max_token=5)  # wrong
model.astream("a", temperature="hot")  # wrong
model.generate_many(["a"], overflow="wrap")  # wrong
model.chat().send("a", sed=1)  # wrong
llamacore.Context(model).stream("a", lora="adapter.gguf")  # wrong
llamacore.Request("a", top_k=0.5)  # wrong
"""


def test_mypy_finds_the_wrong_options_of_a_program(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # Other packages play no part here, and would take most of the time.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'src'}\nfollow_imports = skip\n"
        "[mypy-llamacore.*]\nfollow_imports = silent\n"
    )
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "program.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    ).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", output))) == wrong, output


def test_every_call_has_the_one_list_of_options():
    for owner in (Model, Context, Chat, Request):
        for function in filter(inspect.isfunction, vars(owner).values()):
            options = inspect.signature(function).parameters.get("options")
            if options and options.kind is options.VAR_KEYWORD:
                assert options.annotation == "Unpack[GenerateOptions]", function

    assert typing.get_type_hints(Sampler).items() <= typing.get_type_hints(GenerateOptions).items()


@pytest.mark.parametrize(
    ("name", "of_a_call", "of_the_model"),
    [
        ("temprature", "did you mean 'temperature'", "give 'temperature' to each call"),
        ("contextsize", "give 'context_size' to Model", "did you mean 'context_size'"),
        ("n_ctx", "give 'context_size' to Model", "llamacore calls it 'context_size'"),
        ("n_gpu_layers", "give 'gpu_layers' to Model", "llamacore calls it 'gpu_layers'"),
        ("max_new_tokens", "llamacore calls it 'max_tokens'", "give 'max_tokens' to each call"),
        ("stream", r"model\.stream", r"model\.stream"),
        ("colour", "known ones are .*max_tokens", "known ones are .*context_size"),
    ],
)
def test_an_unknown_name_gets_a_hint(tiny, name, of_a_call, of_the_model):
    for call in (tiny.generate, tiny.chat().send, Context(tiny).astream):
        with pytest.raises(TypeError, match=f"unknown option '{name}'; .*{of_a_call}"):
            call("a", **{name: 1})
    with pytest.raises(TypeError, match=f"unknown argument '{name}' of Model; .*{of_the_model}"):
        Model(**{name: 1})


def test_metadata_fits_a_screen_and_is_whole(smol):
    for metadata in (smol.metadata, llamacore.model_info(smol.path).metadata):
        lines = repr(metadata).splitlines()
        assert len(lines) <= 48
        assert max(map(len, lines)) <= 100
        assert " 'llama.block_count': 30," in lines
        assert "'tokenizer.ggml.tokens': <49,152 items" in str(metadata)
        assert len(json.loads(json.dumps(metadata))["tokenizer.ggml.tokens"]) == 49152
        assert pickle.loads(pickle.dumps(metadata)) == metadata
    assert len(repr(type(metadata)({str(n): [n] * 5 for n in range(500)})).splitlines()) == 48

"""Every function and command that takes a path, on the names and files that people have."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from rewriting import adapter_for
from tiny_checkpoint import converted, make_checkpoint, read_tensors

import llamacore
from llamacore import Context, LlamacoreError, Lora, Model, Tokenizer
from llamacore.cli import main

TEXT = "Pack my box with five dozen liquor jugs.\n" * 2
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
RUN = "run -m model --temp 0 -n 6"

# What a user types, and the file that it means.
NAMES = {
    "scripts": ("мой файл (1), [a-z] 🦙 100% #2 {x}",) * 2,
    "lock file": ("~$draft",) * 2,
    "home": ("~/at home", "home/at home"),
    "tilde": ("./~/here", "~/here"),
    "dash": ("./-dash", "-dash"),
    "long": ("模" * 84,) * 2,
}
if sys.platform == "linux":
    NAMES["latin-1"] = (os.fsdecode(b"caf\xe9"),) * 2


def weights(path):
    return {name: values.tobytes() for name, values in read_tensors(path).items()}


def as_file(name):
    """Where a str is the text itself."""
    return Path(name).absolute() if name.startswith("./~") else Path(name)


# Each reader has the sound file that it takes, and a function of its path or a command line.
READERS = {
    "Model": ("model", lambda path: Model(path).generate("a", **GREEDY).tokens),
    "Model of a checkpoint": ("checkpoint", lambda path: Model(path).generate("a", **GREEDY).tokens),
    "Tokenizer.load": ("model", lambda path: Tokenizer.load(path).encode(TEXT)),
    "Lora": ("lora", lambda path: Model("model").generate("a", lora=Lora(path), **GREEDY).tokens),
    "Context.load": ("context", lambda path: Context.load(Model("model"), path).tokens),
    "convert": ("checkpoint", lambda path: llamacore.convert(path, "out")),
    "quantize": ("model", lambda path: llamacore.quantize(path, "out", "Q4_0")),
    "quantize(imatrix=)": ("imatrix", lambda path: llamacore.quantize("model", "out", "Q4_0", imatrix=path)),
    "imatrix": ("text", lambda path: llamacore.imatrix(Model("model"), as_file(path), "out", context=16)),
    "perplexity": ("text", lambda path: llamacore.perplexity(Model("model"), as_file(path), context=16)),
    "run -m": ("model", "run -m PATH -p a --temp 0 -n 6"),
    "run -f": ("text", f"{RUN} -f PATH"),
    "run -jf": ("schema", f"{RUN} -p a -jf PATH"),
    "run --grammar-file": ("grammar", f"{RUN} -p a --grammar-file PATH"),
    "run --lora": ("lora", f"{RUN} -p a --lora PATH"),
    "run --lora-scaled": ("lora", f"{RUN} -p a --lora-scaled PATH:2"),
    "chat -f": ("text", "chat -m model --temp 0 -n 6 -f PATH"),
    "tokenize -m": ("model", "tokenize -m PATH -p a"),
    "tokenize -f": ("text", "tokenize -m model -f PATH"),
    "inspect": ("model", "inspect PATH"),
    "bench -m": ("model", "bench -m PATH -p 2 -n 0 -r 1 -o json"),
    "convert IN": ("checkpoint", "convert PATH out"),
    "convert --imatrix": ("imatrix", "convert checkpoint out --quantize Q4_0 --imatrix PATH"),
    "quantize IN": ("model", "quantize PATH out Q4_0"),
    "imatrix -f": ("text", "imatrix -m model -c 16 -o out -f PATH"),
    "perplexity -f": ("text", "perplexity -m model -c 16 -f PATH"),
    "perplexity --reference": ("model", "perplexity -m model -c 16 -f text --reference PATH"),
}
WRITERS = {
    "Context.save": lambda path: Context(Model("model")).save(path),
    "convert": lambda path: llamacore.convert("checkpoint", path),
    "quantize": lambda path: llamacore.quantize("model", path, "Q4_0"),
    "imatrix": lambda path: llamacore.imatrix(Model("model"), TEXT, path, context=16),
    "convert OUT": "convert checkpoint PATH",
    "quantize OUT": "quantize model PATH Q4_0",
    "imatrix -o": "imatrix -m model -c 16 -f text -o PATH",
}


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    path = converted(make_checkpoint(folder / "checkpoint"), quantize="F32").rename(folder / "model")
    adapter_for(path, tmp_path_factory.mktemp("adapter"))[0].path.rename(folder / "lora")
    model = Model(path)
    llamacore.imatrix(model, TEXT, folder / "imatrix", context=16)
    context = Context(model)
    context.eval([1, 2, 3])
    context.save(folder / "context")
    for name, text in {"text": TEXT, "schema": '{"const": "é"}', "grammar": 'root ::= "é"'}.items():
        (folder / name).write_text(text, "utf-8")
    return folder


@pytest.fixture(autouse=True)
def _among_sound_files(sound_files, tmp_path, monkeypatch):
    shutil.copytree(sound_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    for folder in ("home", "~"):
        Path(folder).mkdir()


@pytest.fixture
def attempt(capsys):
    """Gives a path to a function or a command line. Returns its result, or with `fails` its error's text."""

    def call(user, path, *, fails=False):
        if callable(user) and fails:
            with pytest.raises((LlamacoreError, OSError, ValueError)) as caught:
                user(path)
            return str(caught.value)
        if callable(user):
            return user(path)
        try:
            status = main([word.replace("PATH", path) for word in user.split()])
        except SystemExit as stop:
            status = stop.code
        printed, told = capsys.readouterr()
        assert bool(status) == fails, told
        if fails:
            assert (printed, told.count("\n")) == ("", 1)
            return told
        if user.startswith("bench"):
            return [row["model_size"] for row in json.loads(printed)]
        return printed.partition("GGUF version")[2] if user.startswith("inspect") else printed

    return call


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reader", READERS)
def test_a_file_is_read_under_any_name(attempt, reader, name):
    (sound, user), (typed, meant) = READERS[reader], NAMES[name]

    def result(path):
        return attempt(user, path), Path("out").exists() and weights(Path("out").replace("written"))

    expected = result(sound)
    (shutil.copytree if sound == "checkpoint" else shutil.copy)(sound, meant)
    assert result(typed) == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_is_written_under_any_name(attempt, writer, name):
    typed, meant = NAMES[name]
    attempt(WRITERS[writer], "plain")
    attempt(WRITERS[writer], typed)
    assert Path(meant).read_bytes() == Path("plain").read_bytes()


@pytest.mark.parametrize("reader", READERS)
def test_what_cannot_be_read_is_named(attempt, reader):
    sound, user = READERS[reader]
    Path("a folder").mkdir()
    Path("no bytes").touch()
    for path in ["~$absent", "a folder", *([] if sound == "text" else ["no bytes"])]:
        assert path in attempt(user, path, fails=True)
    if reader not in ("imatrix", "perplexity", "run --lora-scaled"):  # to which it is a folder, or no FILE
        assert "empty" in attempt(user, "", fails=True)


@pytest.mark.parametrize("writer", WRITERS)
def test_what_cannot_be_written_is_named(attempt, writer):
    for path, words in {"home": "it is a folder", "~$absent/out": "does not exist", "": "empty"}.items():
        assert words in attempt(WRITERS[writer], path, fails=True)


def test_an_empty_file_is_an_empty_text(attempt):
    Path("empty").touch()
    for reader in ("run -f", "chat -f", "tokenize -f"):
        line = READERS[reader][1]
        assert attempt(line, "empty") == attempt(line.replace("-f", "-p"), "")
    for reader in ("imatrix", "perplexity", "imatrix -f", "perplexity -f"):
        assert "has 0 tokens" in attempt(READERS[reader][1], "empty", fails=True)


@pytest.mark.parametrize("name", NAMES)
def test_the_server_takes_any_name(attempt, monkeypatch, name):
    (typed, meant), served = NAMES[name], {}
    monkeypatch.setattr(
        "llamacore.server.listener.create_app", lambda model, **settings: served.update(settings)
    )
    monkeypatch.setattr("llamacore.server.listener.uvicorn", mock.Mock())
    shutil.copy("model", meant)
    attempt("serve --port 0 -m PATH", typed)
    assert served["alias"] == ("caf?" if name == "latin-1" else Path(meant).name)
    shutil.copy("lora", meant)
    attempt("serve --port 0 -m model --lora PATH", typed)
    assert served["defaults"] == {"lora": Lora(Path(meant).absolute())}
    assert "empty" in attempt("serve --port 0 -m model --lora PATH", "", fails=True)


def test_a_value_that_starts_with_a_dash(attempt):
    shutil.copy("text", "-a.txt")
    assert "--file=-a.txt" in attempt(f"{RUN} -f PATH", "-a.txt", fails=True)
    assert attempt(f"{RUN} --file=PATH", "-a.txt") == attempt(f"{RUN} -f PATH", "text")


@pytest.mark.parametrize("line", ["chat -m model --temp 0 -n 20", "tokenize -m model -f -"])
def test_standard_input_reads_as_a_file_does(attempt, monkeypatch, line):
    def piped(encoding, newline, **expected):
        Path("piped").write_text("é, one\n\nдва\n", encoding, newline=newline)
        with Path("piped").open(encoding="utf-8", newline="\n") as file:
            monkeypatch.setattr(sys, "stdin", file)
            return attempt(line, "", **expected)

    assert piped("utf-8-sig", "\r\n") == piped("utf-8", "\n")
    assert "standard input is not UTF-8" in piped("utf-16", "\n", fails=True)
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in attempt(line, "", fails=True)


def test_a_chat_template_however_it_was_saved():
    source, messages = (
        "{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n",
        [{"role": "user", "content": "a"}],
    )
    file = Path("checkpoint/chat_template.jinja")
    file.write_text(source, "utf-8-sig", newline="\r\n")
    for model in (Model("checkpoint"), Model("model", chat_template=file.read_bytes().decode())):
        assert model.tokenizer.render(messages) == "é a\n"
    with pytest.raises(ValueError, match="neither Jinja source"):
        Model("model", chat_template=str(file))
    for encoding in ("utf-16", "cp1252"):
        file.write_text(source, encoding)
        with pytest.raises(llamacore.ModelFileError, match=r"chat_template\.jinja is not UTF-8"):
            llamacore.convert("checkpoint", "out")
    file.write_text("\n")
    Path("checkpoint/tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    assert Model("checkpoint").tokenizer.render(messages) == "é a\n"


@pytest.mark.parametrize("older", [[], ["vocab.json", "merges.txt"], ["vocab.txt"]], ids=str)
def test_a_checkpoint_that_was_saved_on_windows(older):
    folder = Path("checkpoint")
    if older:
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        texts = {
            "vocab.json": json.dumps(model["vocab"]),
            "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, model["merges"])]),
            "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\né\n",
            "tokenizer_config.json": '{"tokenizer_class": "GPT2Tokenizer"}',
        }
        (folder / "tokenizer.json").unlink()
        for name in [*older, "tokenizer_config.json"]:
            (folder / name).write_text(texts[name], "utf-8")
    expected = llamacore.convert(folder, "out").read_bytes()
    for path in [*folder.glob("*.json"), *folder.glob("*.txt")]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert llamacore.convert(folder, "out").read_bytes() == expected

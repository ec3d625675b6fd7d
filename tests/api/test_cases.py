"""Faults that users of other engines met, from the user's side."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from scripts import script
from tiny_checkpoint import converted, make_checkpoint, read_tensors
from tiny_model import END

import llamacore
from llamacore import Context, ContextOverflowError, Model, ModelFileError
from llamacore.cli import main
from llamacore.hardware import resources

LATIN = "I believe\nin the meaning of life, and of a second line.\n"
CYRILLIC = "Съешь же ещё этих мягких\nфранцузских булок.\n"
MIXED = "café, 鱻 と 🦙\nمرحبا नमस्ते\n"


def test_llama_cpps_usual_command_runs_as_given(tiny, tiny_file):
    program = shutil.which("llamacore", path=sysconfig.get_path("scripts")) or "llamacore"
    flags = ["--ignore-eos", "-c", "64", "-n", "128", "-t", "3", "-ngl", "10"]
    done = subprocess.run(
        [program, "run", "-s", "1", "-m", tiny_file, "-p", "I believe", *flags],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
    )
    expected = Context(tiny, size=64).generate("I believe", seed=1, max_tokens=128, ignore_eos=True)
    assert (done.returncode, done.stdout.decode()) == (0, expected.text + "\n"), done.stderr
    warning, timings = done.stderr.decode().splitlines()
    assert warning.startswith("llamacore: warning: gpu_layers=10")
    assert "generated: 128 " in timings


@pytest.fixture(params=["run", "perplexity", "imatrix"])
def read_by_command(request, tiny_file, tmp_path, capsys):
    """Gives a text file to one command. Returns its result, or with `fails` its one line of error."""
    out = tmp_path / "imatrix.gguf"
    flags = {"run": ["-s", "1", "-n", "24", "--ignore-eos"], "imatrix": ["-c", "16", "-o", str(out)]}

    def read(file, *, fails=False):
        command = [request.param, "-m", str(tiny_file), "-f", str(file)]
        status = main(command + flags.get(request.param, ["-c", "16"]))
        printed, told = capsys.readouterr()
        assert status == fails, told
        if fails:
            assert (printed, told.count("\n"), out.exists()) == ("", 1, False)
            return told
        if request.param == "imatrix":
            return {name: values.tobytes() for name, values in read_tensors(out).items()}
        return printed, re.findall(r"prompt: \d+ tokens", told)

    return read


@pytest.mark.parametrize("text", [LATIN, MIXED], ids=["latin", "mixed"])
def test_a_text_gives_one_result_however_it_was_saved(read_by_command, tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    Path("clean").write_bytes(text.encode())
    expected = read_by_command("clean")
    for name, encoding, newline in [
        ("bom.txt", "utf-8-sig", "\n"),
        ("crlf.txt", "utf-8", "\r\n"),
        ("cr.txt", "utf-8", "\r"),
        ("мой текст (1) [🦙] 100% #2.txt", "utf-8-sig", "\r\n"),
        ("./-f", "utf-8", "\n"),
        ("~$draft.txt", "utf-8", "\n"),
    ]:
        Path(name).write_text(text, encoding, newline=newline)
        assert read_by_command(name) == expected, name
    Path("other").write_bytes(f"O{text}".encode())
    assert read_by_command("other") != expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(LATIN, "utf-16"), (LATIN, "utf-32"), (CYRILLIC, "cp1251"), (MIXED, "utf-16")],
    ids=lambda value: value if len(value) < 10 else "text",
)
def test_another_encoding_is_named(read_by_command, tmp_path, text, encoding):
    (tmp_path / "saved.txt").write_text(text, encoding)
    error = read_by_command(tmp_path / "saved.txt", fails=True)
    assert re.search(r"saved\.txt is not UTF-8 text .*save it as UTF-8", error)


def test_a_path_that_holds_no_text_is_named(read_by_command, tmp_path):
    assert re.search(r"No such file.*absent\.txt", read_by_command(tmp_path / "absent.txt", fails=True))
    assert re.search(rf"Is a directory.*{tmp_path.name}", read_by_command(tmp_path, fails=True))


def test_a_stray_nul_is_refused_in_a_file_and_is_text_in_a_str(tiny, tmp_path):
    text = f"{LATIN}\0{LATIN}"
    (tmp_path / "text").write_text(text)
    with pytest.raises(ValueError, match=r"NUL.*UTF-16"):
        llamacore.perplexity(tiny, tmp_path / "text", context=16)
    assert llamacore.perplexity(tiny, text, context=16).tokens > 0


@pytest.mark.parametrize("command", ["convert", "quantize"])
@pytest.mark.parametrize(
    ("fault", "status", "told"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 1, r"llamacore: error: .*make room.*\n"),
        ("os.fsync = lambda _: signal.raise_signal(signal.SIGINT)", 130, r"\n"),
    ],
    ids=["full disk", "ctrl-c"],
)
def test_a_command_that_is_cut_short_fails_and_keeps_the_older_file(tmp_path, command, fault, status, told):
    folder, out = make_checkpoint(tmp_path / "tiny"), tmp_path / "out" / "model.gguf"
    out.parent.mkdir()
    out.write_bytes(b"older")
    arguments = [folder, out] if command == "convert" else [converted(folder), out, "Q8_0"]
    code = f"import os, resource, signal, sys; from llamacore.cli import main; {fault}; sys.exit(main())"
    child = [sys.executable, "-B", "-c", code, command, *arguments]
    done = subprocess.run(child, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "")
    assert re.fullmatch(told, done.stderr)
    assert [(path, path.read_bytes()) for path in out.parent.iterdir()] == [(out, b"older")]


def test_a_left_recursive_grammar_generates_its_language(tiny):
    options = {"grammar": 'root ::= root "a" | "b"', "top_k": 0, "min_p": 0, "temperature": 5}
    results = [tiny.generate("x", seed=seed, **options) for seed in range(12)]
    assert all(re.fullmatch("ba*", each.text) and each.finish_reason == "stop" for each in results)
    assert len({each.text for each in results}) > 1


def test_a_model_still_works_after_each_kind_of_error(tiny_file, tmp_path):
    model, options = Model(tiny_file, context_size=200), {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    context, expected = Context(model), Model(tiny_file).generate("I believe", **options).tokens
    (tmp_path / "cut").write_bytes(tiny_file.read_bytes()[:-1024])
    nothing = dict.fromkeys(range(END + 1), -np.inf)
    for error, words, call in [
        (ModelFileError, "cut short", lambda: Model(tmp_path / "cut")),
        (ModelFileError, "not a saved context", lambda: Context.load(model, tmp_path / "cut")),
        (ContextOverflowError, "201 tokens", lambda: context.generate([1] * 201)),
        (ValueError, "temperature", lambda: context.generate("a", temperature=np.nan)),
        (ValueError, "-inf", lambda: context.generate("a", logit_bias=nothing)),
        (ValueError, "unclosed group", lambda: context.generate("a", regex="^(a$")),
    ]:
        with pytest.raises(error, match=words):
            call()
        for each in (model, context):
            assert each.generate("I believe", **options).tokens == expected, words


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
def test_a_model_takes_the_two_threads_of_its_quota_on_64_cores(tiny_file, tmp_path, monkeypatch):
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert Model(tiny_file).threads == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_more_threads_than_cores_never_cost_tenfold(heavy_file):
    """In processor time, which waiting by spinning burns and a busy neighbour does not."""
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        def seconds(model):
            context, start = llamacore.Context(model), time.process_time()
            for token in range(30):
                context.eval([token])
            return time.process_time() - start
        one, four = (llamacore.Model(path, threads=count) for count in (1, 4))
        print(sorted(seconds(four) / seconds(one) for _ in range(5))[2])
        """
    assert float(script(code, heavy_file)) < 10

import csv
import io
import json
import os
import re
import statistics
import subprocess
import sys

import gguf
import pytest
from tiny_model import reciter

import llamacore
from llamacore.cli import main


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return run


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--temp 0", {"temperature": 0}),
        ("--temp 2 --top-k 9", {"temperature": 2, "top_k": 9}),
        ("--top-p 0.5", {"top_p": 0.5}),
        ("--min-p 0.6", {"min_p": 0.6}),
        ("--typical 0.3", {"typical_p": 0.3}),
        ("--repeat-penalty 3", {"repeat_penalty": 3}),
        ("--repeat-penalty 3 --repeat-last-n 2", {"repeat_penalty": 3, "repeat_last_n": 2}),
        ("--presence-penalty 3", {"presence_penalty": 3}),
        ("--frequency-penalty -1", {"frequency_penalty": -1}),
        ("--mirostat 1", {"mirostat": 1}),
        (
            "--mirostat 2 --mirostat-ent 3 --mirostat-lr 0.5",
            {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
        ),
        ("--xtc-probability 0.5 --xtc-threshold 0.04", {"xtc_probability": 0.5, "xtc_threshold": 0.04}),
        (
            "--dry-multiplier 2 --dry-base 3 --dry-allowed-length 0 --dry-penalty-last-n 9",
            {"dry_multiplier": 2, "dry_base": 3, "dry_allowed_length": 0, "dry_penalty_last_n": 9},
        ),
        ("-l 65+4 -l 65+0.5", {"logit_bias": {65: 4.5}}),
        ("-l 65+4.5 -l 66-inf", {"logit_bias": {65: 4.5, 66: -float("inf")}}),
    ],
)
def test_each_sampling_flag_acts_as_in_the_library(command, tiny, tiny_file, flags, options):
    common = {"seed": 1, "max_tokens": 90, "ignore_eos": True}
    out, err = command(
        "run", "-m", tiny_file, "-p", "I believe", "-s", 1, "-n", 90, "--ignore-eos", *flags.split()
    )
    assert (
        out[:-1]
        == tiny.generate("I believe", **common, **options).text
        != tiny.generate("I believe", **common).text
    )
    assert "generated: 90" in err


@pytest.mark.parametrize(
    ("breakers", "broken"), [([], True), (["none"], False), (["q"], False), ([r"x\n", "q"], True)]
)
def test_dry_sequence_breakers(command, tmp_path, breakers, broken):
    path = reciter("a").write(tmp_path / "reciter.gguf")
    flags = ["--temp", 0, "-n", 1, "--dry-multiplier", 1000]
    flags += [part for breaker in breakers for part in ("--dry-sequence-breaker", breaker)]
    out, _ = command("run", "-m", path, "-p", r"x\nax\n", *flags)
    assert (out == "a\n") == broken


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mirostat 2 --top-k 9", "top_k=9"),
        ("--dry-base 2", "dry_multiplier"),
        ("--dry-multiplier 1 --dry-sequence-breaker none --dry-sequence-breaker x", "none cannot"),
    ],
)
def test_a_sampling_flag_that_cannot_act_is_refused(command, tiny_file, flags, words):
    assert words in command("chat", "-m", tiny_file, "-p", "Hi", *flags.split(), status=1)[1]


def test_llama_cpps_flags_are_taken(command, tiny, tiny_file):
    flags = "-s 1 --ignore-eos -c 64 -n 128 -t 3 -ngl 10 -b 8 --keep -1 --no-mmap -ctk f16 -ctv f16 -fa on"
    out, err = command("run", "-m", tiny_file, "-p", "I believe", *flags.split())
    expected = llamacore.Context(tiny, size=64, keep=9).generate(
        "I believe", seed=1, max_tokens=128, ignore_eos=True
    )
    assert out == expected.text + "\n"
    assert err.startswith("llamacore: warning: gpu_layers=10")
    assert (
        "generated: 17 "
        in command("run", "-m", tiny_file, "-p", "abc", "-c", 20, "-n", -2, "--ignore-eos")[1]
    )


def test_the_model_may_be_an_argument(command, tiny_file):
    flags = ("-p", "a", "-n", 9, "-s", 1)
    expected = command("run", "-m", tiny_file, *flags)[0]
    assert command("run", tiny_file, *flags)[0] == command("run", *flags, tiny_file)[0] == expected


def test_chat(command, tmp_path, monkeypatch):
    path = reciter("Sure.").write(tmp_path / "reciter.gguf")
    assert command("chat", "-m", path, "-p", "Hi", "-sys", "Be kind", "-r", "re")[0] == "Su\n"
    tabbed = reciter("a\tb").write(tmp_path / "tabbed.gguf")
    assert command("chat", "-m", tabbed, "-p", "Hi", "-r", r"\t")[0] == "a\n"
    (tmp_path / "turns").write_text("Hi\n\nMore\n")
    with (tmp_path / "turns").open() as turns:
        monkeypatch.setattr(sys, "stdin", turns)
        assert command("chat", "-m", path)[0] == "Sure.\nSure.\n"


def test_run_shifts_a_full_context_and_chat_stops_at_it(command, tiny_file):
    flags = ("-m", tiny_file, "-p", "abc", "-c", 96, "-n", 200, "--ignore-eos")
    assert re.search(r"generated: 200 .* 10\d old tokens are forgotten$", command("run", *flags)[1])
    assert re.search(r"generated: \d\d .*; seed: \d+; the reply was cut short", command("chat", *flags)[1])


def test_a_long_chat_forgets_old_turns_and_says_so(command, tmp_path, pipe):
    pipe.write(b"Hello\n" * 9)
    pipe.close()
    out, err = command("chat", "-m", reciter("Sure.").write(tmp_path / "reciter.gguf"), "-c", 128)
    assert out == "Sure.\n" * 9
    assert 0 < err.count("old tokens are forgotten") < 9


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "wb", buffering=0) as end:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield end


@pytest.mark.parametrize("name", ["run", "chat"])
@pytest.mark.parametrize("more", [[], ["-f", "-"]])
def test_piped_text_follows_the_prompt(command, tiny, tiny_file, pipe, name, more):
    pipe.write("\ufeffOne.\r\nTwo \\n.\r\n".encode())
    pipe.close()
    text = "Summarize:\n\nOne.\nTwo \\n."
    prompt = text if name == "run" else [{"role": "user", "content": text}]
    expected = tiny.generate(prompt, seed=1, max_tokens=20)
    out, err = command(name, "-m", tiny_file, "-p", "Summarize:", "-s", 1, "-n", 20, *more)
    assert out == expected.text + "\n"
    assert f"prompt: {expected.usage.prompt_tokens} tokens" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which pipes the parent holds")
def test_a_slow_pipeline_is_waited_for_and_an_inherited_idle_pipe_is_not(tiny_file, tmp_path, pipe):
    program = "from llamacore import cli; cli.texts._PIPE_SECONDS = 0; raise SystemExit(cli.main())"
    line = [sys.executable, "-c", program, "run", "-m", str(tiny_file), "-p", "abc", "-n", "1"]
    slow = "until grep -qs standard.input log; do sleep 0.05; done; echo late"
    subprocess.run(["sh", "-c", f'({slow}) | "$@" 2>log', "sh", *line], cwd=tmp_path, check=True, timeout=60)
    assert "prompt: 9 tokens" in (tmp_path / "log").read_text()
    idle = subprocess.run(line, stdin=sys.stdin, capture_output=True, text=True, check=True, timeout=60)
    assert "prompt: 3 tokens" in idle.stderr


def test_a_silent_pipe_is_not_waited_for_and_late_text_is_an_error(command, tiny_file, pipe, monkeypatch):
    monkeypatch.setattr("llamacore.cli.texts._PIPE_SECONDS", 0)
    monkeypatch.setattr("llamacore.cli.texts._is_pipeline", lambda: False)
    line = ("run", "-m", tiny_file, "-p", "abc", "-n", 1)
    assert "prompt: 3 tokens" in command(*line)[1]
    monkeypatch.setattr("llamacore.cli.replies.ReplyPrinter.show", lambda *_, **__: pipe.write(b"late"))
    assert "error: the piped text came too late" in command(*line, status=1)[1]


def test_a_redirected_file_is_used_unless_a_loop_is_reading_it(command, tiny_file, tmp_path, monkeypatch):
    (tmp_path / "lines").write_text("a\nb\n")
    for offset, tokens in ((0, 6), (2, 1)):
        with (tmp_path / "lines").open("rb", buffering=0) as stdin:
            stdin.seek(offset)
            monkeypatch.setattr(sys, "stdin", stdin)
            assert f"prompt: {tokens} tokens" in command("run", "-m", tiny_file, "-p", "a", "-n", 1)[1]


def test_utf_16_without_a_mark_is_refused(command, tiny_file, pipe):
    pipe.write("Hello\n".encode("utf-16-le"))
    pipe.close()
    assert "UTF-16" in command("chat", "-m", tiny_file, status=1)[1]


def test_flags_that_lose_nothing_may_be_repeated(command, tiny_file):
    line = ("tokenize", "--ids", "-m", tiny_file, "--model", tiny_file, "--ids")
    assert command(*line, "-p", "-p x")[0] == f"{list(b'-p x')}\n"


def test_flash_attention_says_that_it_stays_on(command, tiny_file):
    assert "stays on" in command("run", "-m", tiny_file, "-p", "a", "-n", 1, "-fa", "off")[1]


def test_model_info_agrees_with_the_gguf_package(tiny, tiny_file):
    info = llamacore.model_info(tiny_file)
    assert (info.path, info.version, info.metadata) == (tiny_file, 3, tiny.metadata)
    assert info.tensors == tuple(
        llamacore.TensorInfo(each.name, each.tensor_type.name, tuple(each.shape[::-1]), each.n_bytes)
        for each in gguf.GGUFReader(tiny_file).tensors
    )


def test_tokenize(command, tiny_file, tmp_path):
    def ids(*flags):
        return json.loads(command("tokenize", "-m", tiny_file, "--ids", *flags)[0])

    assert ids("-p", r"a\n<|im_end|>") == [97, 10, 258]
    assert ids("-p", r"\n<|im_end|>", "--no-escape", "--no-parse-special") == list(rb"\n<|im_end|>")
    (tmp_path / "windows.txt").write_bytes("\ufeffé\r\nb\r\n".encode())
    assert ids("-f", tmp_path / "windows.txt") == list("é\nb".encode())
    assert command("tokenize", tiny_file, "-p", "a\n")[0] == "    97 -> 'a'\n    10 -> '\\n'\n"


def test_inspect_and_info(command, tiny_file):
    out, _ = command("inspect", tiny_file, "--tensors")
    assert "21 tensors, 21 F32" in out
    assert "llama.block_count = 2" in out
    assert out.splitlines()[-1].split() == ["blk.1.ffn_down.weight", "F32", "48", "x", "72"]
    assert (
        len(json.loads(command("inspect", "-m", tiny_file, "--json")[0])["metadata"]["tokenizer.ggml.tokens"])
        == 259
    )
    assert f"isa: {llamacore.system_info()['isa']}\n" in command("info")[0]
    assert command("--version")[0] == f"llamacore {llamacore.__version__}\n"


def test_bench(command, tiny_file):
    flags = ["bench", "-m", tiny_file, "-p", "8,16", "-n", 4, "-d", "0,40", "-t", "1,2", "-r", 3]
    rows = json.loads(command(*flags, "-o", "json", "--profile")[0])
    tests = ["pp8", "pp16", "tg4", "pp8 @ d40", "pp16 @ d40", "tg4 @ d40"]
    assert [(row["n_threads"], row["test"]) for row in rows] == [(t, test) for t in (1, 2) for test in tests]
    for row in rows:
        assert len(row["samples_ts"]) == 3
        assert (row["avg_ts"], row["stddev_ts"]) == (
            statistics.mean(row["samples_ts"]),
            statistics.stdev(row["samples_ts"]),
        )
        assert sum(row["profile_ns"].values()) == pytest.approx(row["avg_ns"], abs=20)
        assert row["profile_ns"].keys() >= {"attention", "ffn_down", "output"}
    weights = 2 * (2 * 120 * 48 + 2 * 40 * 48 + 3 * 72 * 48 + 2 * 48) + 259 * 48
    assert rows[2]["gmac_per_s"] * rows[2]["avg_ns"] == pytest.approx(4 * weights, rel=1e-4)
    assert [row["test"] for row in csv.DictReader(io.StringIO(command(*flags, "-o", "csv")[0]))] == 2 * tests
    table = command(*flags)[0].splitlines()
    assert len(table) == 14
    assert all(" ± " in line for line in table[2:])


def test_bench_from_python(tiny):
    row = llamacore.bench(tiny, generate=3, depth=5, parallel=2, repetitions=1)
    assert (row["test"], row["avg_ts"] * row["avg_ns"]) == ("tg3 x2 @ d5", pytest.approx(6e9, rel=1e-3))
    for counts, words in (
        ({}, "nothing"),
        ({"prompt": 2, "parallel": 2}, "parallel"),
        ({"depth": -1}, "depth"),
    ):
        with pytest.raises(ValueError, match=words):
            llamacore.bench(tiny, **counts)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run -m absent.gguf -p a", 1, "absent.gguf"),
        ("run -m MODEL -p a --temp nan", 1, "temperature"),
        ("run -m MODEL -c 2 -p abc", 1, "more than 2 tokens"),
        ("run -m MODEL -p a -ctk q9", 1, "cache_type"),
        ("run -m MODEL -f MODEL", 1, "not UTF-8"),
        ("run -m MODEL -f absent.txt", 1, "absent.txt"),
        ("run -m MODEL -p a -l the", 2, "15043-inf"),
        ("run -m MODEL -p a --nonsense", 2, "--nonsense"),
        ("run -m MODEL", 2, "-p/--prompt"),
        ("bench -m MODEL -p 0 -n 0", 1, "nothing to measure"),
        ("bench -m MODEL -n 0 -np 2", 1, "-np applies only"),
        ("imatrix -m absent -n 100", 2, "no flag -n;"),
        ("chat -hfx X", 2, "no flag -hfx;"),
        ("chat A -m B", 2, "the first argument has already given another"),
        ("run -p a", 2, "name a model"),
        ("bench", 2, "name a model"),
        ("chat -m MODEL -p a -rea", 2, "no flag -rea;"),
        ("run -m MODEL -p a -ng 0", 2, "no flag -ng;"),
        ("run -m MODEL -p a --top-=1", 2, "no flag --top-;"),
        ("bench -m MODEL -de cpu", 2, "no flag -de;"),
        ("--vers", 2, "COMMAND"),
        ("chat -m A -m B", 2, "-m has already given another"),
        ("run -m MODEL -p a --prompt b", 2, "-p has already given another"),
        ("run -m MODEL -p a --lora A --lora B", 2, "--lora has already"),
        ("run -m MODEL -p a --weights mapped --no-mmap", 2, "--weights has already"),
        ("imatrix -m MODEL -f a -f b", 2, "-f has already"),
        ("inspect", 2, "name a model"),
        ("", 2, "COMMAND"),
    ],
)
def test_a_failure_is_one_line(command, tiny_file, arguments, status, words):
    out, err = command(*(tiny_file if word == "MODEL" else word for word in arguments.split()), status=status)
    assert (out, err.count("\n")) == ("", 1)
    assert words in err


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_an_endless_run_ends_quietly(tiny_file, ending):
    command = [
        sys.executable,
        "-m",
        "llamacore",
        "run",
        "-m",
        tiny_file,
        "-p",
        "",
        "-n",
        "-1",
        "--ignore-eos",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(10)
        if ending == "interrupt":
            process.send_signal(2)
            process.stdout.read()
        process.stdout.close()
        assert (process.wait(60), process.stderr.read().strip()) == (
            130 if ending == "interrupt" else 141,
            b"",
        )


@pytest.mark.parametrize(
    ("flag", "text"), [("-jf", '{\n"const": "é"\n}'), ("--grammar-file", '# é\nroot ::= "\\"é\\""\n')]
)
def test_constraints_from_files_as_people_save_them(command, tiny_file, tmp_path, flag, text):
    run, file = ("run", "-m", tiny_file, "-p", "a"), tmp_path / "мой файл (1).txt"
    assert command(*run, flag.removesuffix("-file").removesuffix("f"), text)[0] == '"é"\n'
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert command(*run, flag, file)[0] == '"é"\n'
    file.write_text(text, "utf-16")
    assert "is not UTF-8 text" in command(*run, flag, file, status=1)[1]
    file.write_text("{")
    assert ("not valid JSON" if flag == "-jf" else "cannot be enforced") in command(
        *run, flag, file, status=1
    )[1]


def test_reasoning_goes_to_standard_error(command, tiny_file):
    flags = ("--chat-template", "{{ 'a' }}{# </think> #}", "--grammar", 'root ::= "<think>Hm</think>Yes"')
    out, err = command("chat", "-m", tiny_file, "-p", "a", *flags)
    assert (out, err.startswith("Hm\n\n")) == ("Yes\n", True)


def test_a_reply_s_prefix_and_a_suffix(command, tmp_path):
    model = reciter("Sure.")
    model.keys |= {
        f"tokenizer.ggml.fim_{k}_token_id": i for k, i in (("pre", 0), ("suf", 1), ("mid", ord("u")))
    }
    path = model.write(tmp_path / "reciter.gguf")
    out, err = command("chat", "-m", path, "-p", "Hi", "--reply-prefix", "Oh, Su")
    assert (out, "generated: 3" in err) == ("Oh, Sure.\n", True)
    assert command("run", "-m", path, "-p", "a", "--suffix", "b")[0] == "re.\n"


def test_a_reasoning_budget(command, tiny_file):
    thinks = "{% for m in messages %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    thinks += "{% endif %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
    flags = ("--chat-template", thinks, "--reasoning-budget", 3, "-l", "97+99", "-n", 13)
    out, err = command("chat", "-m", tiny_file, "-p", "Hi", *flags)
    assert (out, err.split()[0]) == ("aa\n", "aaa")


def test_only_generating_commands_load_a_draft_head(command, tiny_file, monkeypatch):
    heads = []
    monkeypatch.setattr("llamacore.model.find_draft_head", lambda source, *_: heads.append(source))
    for flags in ([], ["--draft-head", "head.gguf"], ["--no-draft-head"]):
        command("run", "-m", tiny_file, "-p", "a", "-n", 1, *flags)
    command("bench", "-m", tiny_file, "-p", 1, "-n", 1, "-r", 1)
    assert heads == ["auto", "head.gguf", None, None]

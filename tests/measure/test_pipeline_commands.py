import subprocess
import sys

import pytest
from tiny_checkpoint import make_checkpoint, read_formats, read_keys

import llamacore
from llamacore import Model
from llamacore.cli import main

TEXT = "Pack my box with five dozen liquor jugs. " * 4


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_checkpoint(tmp_path / "tiny")
    (tmp_path / "text").write_text(TEXT)

    def run(line, status=0):
        code = main(line.split())
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


def test_from_a_checkpoint_to_a_measured_file(command):
    assert command("convert tiny bf16.gguf --quantize bf16") == "bf16.gguf\n"
    assert command("imatrix -m bf16.gguf -f text -c 32 --chunks 2 -o i.gguf -t 1") == "i.gguf\n"
    assert (read_keys("i.gguf")["imatrix.chunk_count"], read_keys("i.gguf")["imatrix.chunk_size"]) == (2, 32)
    types = "--tensor-type attn_v=q5_0 --output-tensor-type f16 --token-embedding-type q5_1"
    assert command(f"quantize --imatrix i.gguf {types} -t 1 bf16.gguf q4.gguf Q4_0") == "q4.gguf\n"
    formats = read_formats("q4.gguf")
    names = ("blk.0.attn_q", "blk.1.attn_v", "output", "token_embd")
    assert [formats[f"{name}.weight"] for name in names] == ["Q4_0", "Q5_0", "F16", "Q5_1"]
    assert read_keys("q4.gguf")["quantize.imatrix.file"] == "i.gguf"
    expected = llamacore.perplexity(Model("q4.gguf"), TEXT, context=32, reference=Model("bf16.gguf"))
    for reference in ("bf16.gguf", "tiny --reference-quantize BF16"):
        assert command(f"perplexity -m q4.gguf -f text -c 32 --reference {reference}") == f"{expected}\n"
    assert "--allow-requantize" in command("quantize q4.gguf q8.gguf Q8_0", status=1)
    assert command("quantize --allow-requantize q4.gguf q8.gguf Q8_0") == "q8.gguf\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert tiny out.gguf --tensor-type up=F16 --tensor-type up=F32", "twice"),
        ("perplexity -m tiny -f absent", "absent"),
        ("perplexity -m tiny -f text --reference-quantize F16", "needs --reference"),
        ("imatrix -m tiny -f text", "one chunk takes 512"),
    ],
)
def test_a_failure_is_one_line(command, line, words):
    (message,) = command(line, status=1).splitlines()
    assert words in message


def test_the_running_estimate_goes_to_standard_error(tiny, tiny_file):
    line = [sys.executable, "-m", "llamacore", "perplexity", "-m", tiny_file, "-f", "-", "-c", "32"]
    done = subprocess.run(line, input=TEXT, capture_output=True, text=True, check=True)
    expected = llamacore.perplexity(tiny, TEXT, context=32)
    assert done.stdout == f"{expected}\n"
    for number, (shown, value) in enumerate(zip(done.stderr.splitlines(), expected.running, strict=True), 1):
        assert f"{number}/5: PPL = {value:.4f}" in shown
        assert shown.endswith("left") == (1 < number < 5)

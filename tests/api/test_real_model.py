"""SmolLM2-135M-Instruct, from the Hub."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

QUESTION = "What is the capital of France?"
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def test_the_command_answers(smol, smol_id, isa):
    command = [
        sys.executable,
        "-m",
        "llamacore",
        "chat",
        "-m",
        smol_id,
        "-p",
        QUESTION,
        "--temp",
        "0",
        "-n",
        "8",
        "-v",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert isa in done.stderr


def test_a_chat_remembers(smol):
    chat = smol.chat(system="Answer briefly.")
    assert "Paris" in "".join(chat.stream(QUESTION, temperature=0))
    second = chat.send("And of Italy?", temperature=0, max_tokens=30)
    assert "Rome" in second.text
    assert second.usage.cached_tokens > 20


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_run(smol, example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert "Paris" in capsys.readouterr().out

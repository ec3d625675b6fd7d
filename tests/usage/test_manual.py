"""The samples in README.md and docs/ run as they are written. test_ray_actors.py runs those for Ray."""

import os
import re
import shlex
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import manual
import pytest
from manual import PAGES, run_python, samples
from tiny_checkpoint import make_checkpoint

import llamacore
from llamacore.vision.idefics3 import Idefics3

# A pattern that a page's output holds. Any other page has only to run.
SAYS = {
    "README.md": "blue",
    "devices.md": "cpu",
    "images.md": "HARBOUR",
    "langchain.md": "Paris.*Review.mood='glad'.*384",
    "moving.md": "Paris",
    "quantization.md": "same top token",
    "recipes.md": "9:40.*42.*'Positive', 'Negative'.*(Paris.*){5}384.*accuracy: 1.0",
    "server.md": "blue",
    "schemas.md": "name='Ann' age=31",
}
FOR_CLIENTS = ("langchain.md", "recipes.md")
NO_TELEMETRY = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def commands(page):
    """The arguments of each call of `llamacore` in the page's shell samples."""
    lines = (
        line for sample in samples(page, "sh") for line in re.split(r"\n|&&", sample.replace("\\\n", ""))
    )
    calls = (shlex.split(line, comments=True) for line in lines if "llamacore " in line)
    return [words[1:] for words in calls if words and Path(words[0]).name == "llamacore"]


@contextmanager
def serving(*arguments):
    """Yields the address. The port is a free one, since the default may be another program's."""
    line = [sys.executable, "-m", "llamacore", *arguments, "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            greeting = next((line for line in process.stderr if line.startswith("serving ")), None)
            assert greeting, f"{arguments} did not start"
            yield greeting.split()[-1].removesuffix("/")
        finally:
            process.kill()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the texts that the manual takes the reader to have."""
    monkeypatch.chdir(tmp_path)
    for name, thing in (("calibration.txt", "boat"), ("test.txt", "train")):
        lines = (f"On day {day}, the {thing} left {day % 7 + 2} minutes late.\n" for day in range(45))
        (tmp_path / name).write_text("".join(lines))
    with mock.patch.dict(os.environ, NO_TELEMETRY):
        yield tmp_path


@pytest.mark.filterwarnings("ignore::llamacore.DeviceWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.clients] * (page.name in FOR_CLIENTS))
        for page in PAGES
        if samples(page, "python") and page.name != "ray.md"
    ],
    ids=lambda p: p.name,
)
def test_python_samples(page, folder, smol, smol_id, monkeypatch, capfd):
    (folder / "model.gguf").symlink_to(smol.path)
    monkeypatch.setitem(sys.modules, "ray", None)  # only test_ray_actors.py keeps Ray on this machine
    if page.name == "images.md":  # the overview alone, at a fifth of the time; the notebook takes all tiles
        monkeypatch.setattr(Idefics3, "_scaled", lambda projector, *_: (projector.side, projector.side))
    if any("http://127.0.0.1:8080" in sample for sample in samples(page, "python")):
        own = [arguments for arguments in commands(page) if arguments[0] == "serve"]
        with serving(*(own or [["serve", "-m", smol_id]])[0], "--temp", "0", "-n", "200") as address:
            # In a process of their own, since some clients keep one pool of connections for all event loops.
            subprocess.run([sys.executable, manual.__file__, page, address], check=True)
    else:
        run_python(page)
    assert re.search(SAYS.get(page.name, ""), output := capfd.readouterr().out, re.DOTALL), output


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_shell_samples(page, folder, smol_id):
    """On a tiny checkpoint, since a folder that exists is taken before a Hub id."""
    checkpoint = make_checkpoint(folder / smol_id, max_position_embeddings=4096)
    llamacore.convert(checkpoint, "model.gguf")
    for arguments in commands(page):
        if arguments[0] == "serve":
            with serving(*arguments) as address:
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(f"{address}/health") as response:
                    assert response.status == 200
        else:
            done = subprocess.run([sys.executable, "-m", "llamacore", *arguments], capture_output=True)
            assert done.returncode == 0, (arguments, done.stderr)
            assert done.stdout


def test_no_sample_hides_under_another_label():
    """PowerShell is for the README's commands for Windows, which say that they have not been run."""
    labels = {label for page in PAGES for label in re.findall(r"^ *```\S+", page.read_text("utf-8"), re.M)}
    runnable = {label for label in labels if re.search("py|sh|console", label)}
    assert runnable == {"```python", "```sh", "```powershell"}

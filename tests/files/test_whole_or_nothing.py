import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
from tiny_checkpoint import converted, make_checkpoint, read_tensors

import llamacore

OLDER = {"tiny.gguf": b"the older model"}


@pytest.fixture(params=["convert", "quantize"])
def job(request, tmp_path):
    """A function's name, its source, and its arguments after the output."""
    folder = make_checkpoint(tmp_path / "tiny")
    return ("convert", folder) if request.param == "convert" else ("quantize", converted(folder), "Q8_0")


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "out" / "tiny.gguf"
    path.parent.mkdir()
    path.write_bytes(OLDER[path.name])
    return path


@pytest.fixture(params=["nameless", "named"])
def either_kind_of_temporary_file(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def contents(out):
    return {path.name: path.read_bytes() for path in out.parent.iterdir()}


def write(job, out, **options):
    name, source, *rest = job
    getattr(llamacore, name)(source, out, *rest, **options)


def write_in_child(job, out, *, setup="", progress="None"):
    name, source, *rest = job
    script = (
        f"import os, resource, signal, sys\nimport llamacore\n{setup}\n"
        f"llamacore.{name}(*sys.argv[1:], progress={progress})"
    )
    return subprocess.run(
        [sys.executable, "-B", "-c", script, source, out, *rest], capture_output=True, text=True
    )


@pytest.mark.usefixtures("either_kind_of_temporary_file")
def test_success_replaces_the_file_behind_a_link_and_keeps_its_permissions(job, out, tmp_path):
    out.chmod(0o600)
    mode = out.stat().st_mode
    (tmp_path / "link.gguf").symlink_to(out)
    write(job, tmp_path / "link.gguf")
    assert list(contents(out)) == [out.name]
    assert out.stat().st_mode == mode
    assert "output.weight" in read_tensors(out)


@pytest.mark.usefixtures("either_kind_of_temporary_file")
def test_ctrl_c(job, out):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(job, out, progress=interrupt)
    assert contents(out) == OLDER


def test_too_little_space_is_seen_before_any_work(job, out, monkeypatch):
    usage = shutil.disk_usage(out)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="1,000 free") as caught:
        write(job, out, progress=lambda *_: pytest.fail("the work began"))
    assert caught.value.errno == errno.ENOSPC
    assert contents(out) == OLDER


@pytest.mark.parametrize("limit", [1000, 100_000])
def test_space_runs_out_on_the_way(job, out, limit):
    child = write_in_child(job, out, setup=f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2)")
    assert child.returncode == 1
    assert "make room" in child.stderr.splitlines()[-1]
    assert contents(out) == OLDER


def test_a_kill(job, out):
    child = write_in_child(job, out, progress="lambda done, _: done and signal.raise_signal(signal.SIGKILL)")
    assert child.returncode == -signal.SIGKILL
    assert {name: data for name, data in contents(out).items() if not name.endswith(".partial")} == OLDER


def test_abandoned_drafts_are_removed_and_live_ones_kept(job, out):
    old, live = out.with_name(".tiny.gguf.old.partial"), out.with_name(".tiny.gguf.live.partial")
    old.touch()
    live.touch()
    os.utime(old, (0, 0))
    write(job, out)
    assert set(contents(out)) == {out.name, live.name}

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
from tiny_checkpoint import make_checkpoint, read_tensors

from llamacore.files.convert import convert

OLDER = {"tiny.gguf": b"the older model"}


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "tiny")


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "out" / "tiny.gguf"
    path.parent.mkdir()
    path.write_bytes(OLDER[path.name])
    return path


@pytest.fixture(params=["nameless", "named"])
def either_kind_of_draft(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def contents(out):
    return {path.name: path.read_bytes() for path in out.parent.iterdir()}


def convert_in_child(folder, out, *, setup="", progress="None"):
    script = (
        f"import os, resource, signal, sys\nfrom llamacore.files.convert import convert\n{setup}\n"
        f"convert(*sys.argv[1:], progress={progress})"
    )
    return subprocess.run([sys.executable, "-B", "-c", script, folder, out], capture_output=True, text=True)


@pytest.mark.usefixtures("either_kind_of_draft")
def test_success_replaces_the_file_behind_a_link_with_the_usual_permissions(folder, out, tmp_path):
    mode = out.stat().st_mode
    (tmp_path / "link.gguf").symlink_to(out)
    convert(folder, tmp_path / "link.gguf")
    assert list(contents(out)) == [out.name]
    assert out.stat().st_mode == mode
    assert "output.weight" in read_tensors(out)


@pytest.mark.usefixtures("either_kind_of_draft")
def test_ctrl_c(folder, out):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(folder, out, progress=interrupt)
    assert contents(out) == OLDER


def test_too_little_space_is_seen_before_any_work(folder, out, monkeypatch):
    usage = shutil.disk_usage(out)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="1,000 free") as caught:
        convert(folder, out, progress=lambda *_: pytest.fail("the work began"))
    assert caught.value.errno == errno.ENOSPC
    assert contents(out) == OLDER


@pytest.mark.parametrize("limit", [1000, 100_000])
def test_space_runs_out_on_the_way(folder, out, limit):
    child = convert_in_child(folder, out, setup=f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2)")
    assert child.returncode == 1
    assert "make room" in child.stderr.splitlines()[-1]
    assert contents(out) == OLDER


def test_a_kill(folder, out):
    child = convert_in_child(
        folder, out, progress="lambda done, _: done and signal.raise_signal(signal.SIGKILL)"
    )
    assert child.returncode == -signal.SIGKILL
    assert {name: data for name, data in contents(out).items() if not name.endswith(".partial")} == OLDER


def test_abandoned_drafts_are_removed_and_live_ones_kept(folder, out):
    old, live = out.with_name(".tiny.gguf.old.partial"), out.with_name(".tiny.gguf.live.partial")
    old.touch()
    live.touch()
    os.utime(old, (0, 0))
    convert(folder, out)
    assert set(contents(out)) == {out.name, live.name}

"""Files that appear whole or not at all."""

import errno
import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamacore.formats.split import part_names

# A live writer touches its temporary file far more often than this.
_ABANDONED_AFTER_SECONDS = 3600
# How many characters of the target's name a temporary file takes. At four bytes each, 255 bytes suffice.
_NAME_LENGTH = 56


def check_target(target: Path, *inputs: Path | None) -> None:
    """Raise if `target` cannot become a file, or is one of the `inputs` or another part of a split one."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {target}: it is a folder or a device; give the path of a file")
    parts = (path.with_name(name) for path in inputs if path for name in part_names(path.name))
    if target.exists() and any(part.exists() and target.samefile(part) for part in parts):
        raise ValueError(
            f"Cannot write {target}: it is also an input, and would be lost; choose another path"
        )


def check_room(target: Path, size: int) -> None:
    """Raise if the disk of `target` has no room for `size` bytes."""
    target = target.resolve()
    _remove_abandoned_files(target)
    free = shutil.disk_usage(target.parent).free
    if free < size:
        raise OSError(
            errno.ENOSPC,
            f"Cannot write {target}: it needs {size:,} bytes and the disk has {free:,} free; "
            "make room or choose another disk",
        )


@contextmanager
def replacing(target: Path, size: int) -> Iterator[Path]:
    """Yield a path to write about `size` bytes to. It becomes `target` if the block ends normally."""
    target = target.resolve()  # a link stays a link, and we write on the disk of the real file
    check_target(target)
    check_room(target, size)
    partial = _partial_name(target)
    try:
        with _synced(partial) as path:
            yield path
        with suppress(OSError):  # a private file stays private
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Cannot write {target}: {error.strerror}; make room or choose another disk"
            raise OSError(error.errno, message) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_file(target: Path) -> Iterator[Path]:
    """Yield a free path beside `target`, for a step on the way to it. The file is removed after the block."""
    path = _partial_name(target.resolve())
    try:
        yield path
    finally:
        with suppress(OSError):  # Windows refuses while a traceback keeps it open; a later run removes it
            path.unlink()


def _partial_name(target: Path) -> Path:
    return target.with_name(f".{target.name[:_NAME_LENGTH]}.{os.urandom(6).hex()}.partial")


@contextmanager
def _synced(partial: Path) -> Iterator[Path]:
    """Yield a path whose content is on the disk, under the name `partial`, after the block."""
    nameless = _open_nameless(partial.parent)
    descriptor = (
        os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666) if nameless is None else nameless
    )
    try:
        path = partial if nameless is None else Path(f"/proc/self/fd/{nameless}")
        yield path
        os.fsync(descriptor)
        if nameless is not None:
            # Only with a src_dir_fd does Python use linkat, which follows the link in /proc.
            os.link(path, partial, src_dir_fd=descriptor)
    finally:
        os.close(descriptor)


def _open_nameless(folder: Path) -> int | None:
    """Open a file that even a kill does not leave behind, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _remove_abandoned_files(target: Path) -> None:
    for partial in target.parent.glob(f".{glob.escape(target.name[:_NAME_LENGTH])}.*.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()

"""Files that appear whole or not at all."""

import errno
import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A live writer touches its draft far more often than this.
_ABANDONED_AFTER_SECONDS = 3600
# The characters of its target's name that a draft's has. At four bytes each, it stays within 255 bytes.
_NAME_IN_DRAFT = 56


def check_target(target: Path, *inputs: Path | None) -> None:
    """Raise if `target` cannot become a file, so that callers can fail before they do long work."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {target}: it is a folder or a device; give the path of a file")
    if target.exists() and any(path and path.exists() and target.samefile(path) for path in inputs):
        raise ValueError(
            f"Cannot write {target}: it is also an input, and would be lost; choose another path"
        )


@contextmanager
def replacing(target: Path, size: int) -> Iterator[Path]:
    """Yield a path to write about `size` bytes to. It becomes `target` if the block ends normally."""
    target = target.resolve()  # a link stays a link, and the draft is on the disk of the real file
    check_target(target)
    _remove_abandoned_drafts(target)
    free = shutil.disk_usage(target.parent).free
    if free < size:
        raise OSError(
            errno.ENOSPC,
            f"Cannot write {target}: it needs {size:,} bytes and the disk has {free:,} free; "
            "make room or choose another disk",
        )
    draft = target.with_name(f".{target.name[:_NAME_IN_DRAFT]}.{os.urandom(6).hex()}.partial")
    try:
        with _synced(draft) as path:
            yield path
        draft.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Cannot write {target}: {error.strerror}; make room or choose another disk"
            raise OSError(error.errno, message) from error
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _synced(draft: Path) -> Iterator[Path]:
    """Yield a path whose content is on the disk, under the name `draft`, after the block."""
    nameless = _open_nameless(draft.parent)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666) if nameless is None else nameless
    try:
        path = draft if nameless is None else Path(f"/proc/self/fd/{nameless}")
        yield path
        os.fsync(descriptor)
        if nameless is not None:
            # Only with a src_dir_fd does Python use linkat, which follows the link in /proc.
            os.link(path, draft, src_dir_fd=descriptor)
    finally:
        os.close(descriptor)


def _open_nameless(folder: Path) -> int | None:
    """Open a file that even a kill does not leave behind, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _remove_abandoned_drafts(target: Path) -> None:
    for draft in target.parent.glob(f".{glob.escape(target.name[:_NAME_IN_DRAFT])}.*.partial"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()

"""Listing and downloading a repository on the Hugging Face Hub, into the Hub client's own cache."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from json import JSONDecodeError
from pathlib import Path
from traceback import walk_tb
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from llamacore.conversion.folder import (
    CONFIG,
    DESCRIPTIONS,
    Snapshot,
    is_checkpoint,
    matching,
    require_checkpoint,
    shard_names,
)
from llamacore.errors import LlamacoreError
from llamacore.progress import Progress, report
from llamacore.sources import cache

_TIMEOUT_SECONDS = 30
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_NOT_THE_HUB = (
    "the answer did not come from the Hub, and may be the page of a proxy or a login portal; "
    "check the network, HTTPS_PROXY and HF_ENDPOINT"
)


class Repository:
    """The files of one revision. Where the Hub cannot be asked, those downloaded before, unless `online`."""

    def __init__(self, name: str, revision: str, *, online: bool = False) -> None:
        self.name = name
        self._revision = revision
        self.folder: Path | None = None
        self._commit: str | None = None  # that the files must be from
        self.unreachable: LlamacoreError | None = None  # why `files` may be incomplete
        try:
            with self._explaining():
                info = huggingface_hub.HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
                self.files = [sibling.rfilename for sibling in info.siblings or []]
                self._commit = info.sha if online else None
        except LlamacoreError as error:
            self.unreachable = copy(error)  # whose traceback would keep the caller's variables alive
            self.files = [] if online else self._downloaded()
            if not self.files:
                raise

    def download(self, files: Iterable[str], progress: Progress) -> Path:
        """Fetch the files, and return the folder that holds the revision. Its name is the commit."""
        for file in files:
            with self._explaining(), ExitStack() as stack:
                # By name and not by commit, since only then does the client note what the name stands for.
                path = huggingface_hub.hf_hub_download(
                    self.name,
                    file,
                    revision=self._revision,
                    local_files_only=self.unreachable is not None,
                    tqdm_class=_bar_class(progress, f"Downloading {file}", stack),
                )
            folder = Path(path).absolute().parents[file.count("/")]
            if self._commit not in (None, folder.name):  # the client falls back on its cache in silence
                raise LlamacoreError(f"Cannot get the newest {file} of {self.name} from the Hub; try again")
            if self.folder not in (None, folder):
                raise LlamacoreError(f"{self.name} changed on the Hub during the download; try again")
            self.folder = folder
        assert self.folder is not None
        return self.folder

    def _downloaded(self) -> list[str]:
        with suppress(errors.CacheNotFound):
            for repo in huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos:
                if (repo.repo_type, repo.repo_id) == ("model", self.name):
                    for cached in repo.revisions:
                        if self._revision in (cached.commit_hash, *cached.refs):
                            folder = cached.snapshot_path
                            return [file.file_path.relative_to(folder).as_posix() for file in cached.files]
        return []

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client also raises bare RuntimeErrors, OSErrors and JSON errors
            if _passed_through(error, report.__module__):  # the user's progress function raised it
                raise
            raise LlamacoreError(f"Cannot get {self.name} from the Hub: {self._cause(error)}") from error

    def _cause(self, error: BaseException) -> str:
        detail = str(error).partition("\n")[0] or type(error).__name__
        match error:
            case errors.LocalEntryNotFoundError() if error.__cause__:
                return self._cause(error.__cause__)
            case errors.GatedRepoError():
                return f"it is gated; accept its terms on its page, then {_LOG_IN}"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return f"there is no such repository, or it is private; check the name, or {_LOG_IN}"
            case errors.RevisionNotFoundError():
                return f"it has no revision {self._revision!r}; give one of its branches, tags or commits"
            case errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE is set; unset that for the download"
            case errors.HfHubHTTPError():
                return _explain_status(error.response)
            case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS | errno.ENOTDIR):
                return f"its cache cannot be written ({detail}); make room, or move HF_HUB_CACHE"
            case _ if _passed_through(error, "xet_get"):
                return f"the Xet transfer failed ({detail}); set HF_HUB_DISABLE_XET=1 to use plain HTTP"
            case (
                errors.FileMetadataError() | JSONDecodeError() | UnicodeError() | LookupError() | TypeError()
            ):
                return _NOT_THE_HUB
            case OSError() if detail.startswith("Consistency check failed"):
                return "a file arrived with the wrong size; try again, and check any proxy on the way"
        return f"the connection failed ({detail}); check the network and try again"


def _passed_through(error: BaseException, name: str) -> bool:
    """Whether a function or a module of this name is in the error's traceback."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return any(name in (frame.f_code.co_name, frame.f_globals.get("__name__")) for frame in frames)


def _explain_status(response: Any) -> str:
    status = response.status_code
    if status == 429:
        wait = response.headers.get("Retry-After", "")
        when = f"in {wait} seconds" if wait.isdigit() else "in a few minutes"
        return f"its rate limit is reached (status 429); try again {when}, or for a higher limit {_LOG_IN}"
    if status == 407 or (status < 500 and "html" in response.headers.get("Content-Type", "")):
        return f"with status {status}, {_NOT_THE_HUB}"
    way_out = f"check the name, or {_LOG_IN}" if status in (401, 403, 404) else "try again later"
    return f"the server answered with status {status}; {way_out}"


def download_descriptions(repository: Repository) -> Path:
    """Fetch a checkpoint's small files, and return their folder."""
    if repository.unreachable and not is_checkpoint(repository.files):
        raise repository.unreachable
    require_checkpoint(repository.files, repository.name)
    return repository.download(matching(repository.files, DESCRIPTIONS), progress=False)


def download_weights(repository: Repository, folder: Path, progress: Progress) -> Snapshot:
    """Add the weights to the small files in `folder`, but only if they can be converted."""
    from llamacore.conversion.checkpoint import check_convertible

    check_convertible(folder)
    # In case no conversion is cached from them.
    cache.note_leftover(repository.name, [cache.hub_entry(repository.name, folder.name, "")], {})
    return Snapshot(repository.download(shard_names(folder, repository.files), progress))


def downloaded_folder(name: str, commit: str) -> Path | None:
    """The folder of a checkpoint's commit in the client's cache, without asking the Hub."""
    config = huggingface_hub.try_to_load_from_cache(name, CONFIG, revision=commit)
    return Path(config).parent if isinstance(config, str) else None


def _bar_class(progress: Progress, description: str, stack: ExitStack) -> Any:
    """A stand-in for tqdm that routes one download to `report`, leaving the client's settings alone."""

    class Bar:
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            self.total, self.n = total, 0
            self._advance = stack.enter_context(report(progress, total or 0, description, "B"))
            self.update(initial)

        def update(self, n: int) -> None:
            if n:
                self.n += n
                self._advance(n)

        def __enter__(self) -> "Bar":
            return self

        def _ignore(self, *_: object, **__: object) -> None:
            pass

        # With update_transfer, a Xet download uses this one bar in place of two.
        __exit__ = close = refresh = set_postfix_str = update_transfer = set_transfer_postfix_str = _ignore

    return Bar

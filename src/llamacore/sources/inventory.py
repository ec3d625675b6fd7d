"""What llamacore keeps on the disk, read from its cache without asking the Hub."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from llamacore.arguments import user_path
from llamacore.conversion.folder import ADAPTER_WEIGHTS
from llamacore.errors import LlamacoreError
from llamacore.formats.split import part_names
from llamacore.sources import cache, hub_cache
from llamacore.sources.location import HubSource, hub_source, mix_of, mmproj_of, models

_CONVERSION = re.compile(r"[0-9a-f]+-[A-Z0-9_]*\.gguf")


@dataclass
class Entry:
    """A model in one mix or an adapter, at one commit, or the downloads that a removed one has left."""

    folder: Path  # its repository's or its checkpoint's folder in our cache
    files: list[Path]  # the one to open comes first
    companions: cache.Companions = field(default_factory=dict)
    records: list[Path] = field(default_factory=list)
    is_leftover: bool = False

    @property
    def repo(self) -> str | None:
        return self.folder.name.replace("--", "/", 1) if self.folder.parent.name == "hub" else None

    @property
    def is_conversion(self) -> bool:
        return self.files[0].parent == self.folder

    @property
    def commit(self) -> str:
        """For a local checkpoint, the hash of its state."""
        return self.files[0].name.partition("-")[0] if self.is_conversion else self._snapshot.name

    @property
    def file(self) -> str | None:
        """Its name in the repository, unless it is a conversion."""
        return None if self.is_conversion else self.files[0].relative_to(self._snapshot).as_posix()

    @property
    def mix(self) -> str | None:
        """Empty for the note of a checkpoint's download, which comes before any conversion."""
        return mix_of(self.file) if self.file else self.files[0].stem.partition("-")[2]

    @property
    def variant(self) -> str | None:
        """What the same model has in common at all commits."""
        return self.file or self.mix

    @property
    def name(self) -> str:
        """The source by which it was opened, or else one that names it."""
        if not self.repo:
            return cache.recall_folder(self.folder) or str(self.files[0])
        used = (source for source, quantize in self.requests("main") if not quantize)
        source = next(used, None)
        if source is None or source.file:
            return self.full_name
        return f"{self.repo}:{source.mix}" if source.mix else self.repo

    @property
    def full_name(self) -> str:
        if self.repo and self.file == ADAPTER_WEIGHTS:
            return self.repo
        return f"{self.repo}/{self.file}" if self.file else f"{self.repo}:{self.mix}"

    def requests(self, revision: str) -> list[tuple[HubSource, str | None]]:
        """The sources and values of `quantize` that lead here. A record's name is only a hash of them."""
        plain, mix = HubSource(self.repo or "", None, None, revision), self.mix
        tags = [prefix + mix for prefix in ("", "UD-", "I1-")] if mix else []
        parts = [file.relative_to(self._snapshot).as_posix() for file in self.files] if self.file else []
        sources = [
            plain,
            *(plain._replace(mix=tag) for tag in tags),
            *(plain._replace(file=p) for p in parts),
        ]
        candidates = [*((source, None) for source in sources), (plain, mix)]
        return [request for request in candidates if self.answers(*request)]

    def answers(self, source: HubSource, quantize: str | None) -> bool:
        kinds = [quantize] if quantize else [None, cache.ADAPTER]
        requests = tuple(cache.record_path(source, kind).stem for kind in kinds)
        return any(record.name.startswith(requests) for record in self.records)

    def conversions(self) -> set[Path]:
        if not self.is_conversion:
            return set()
        files = [self.files[0], *self.folder.glob(f"{self.commit}-mmproj*.gguf")]
        return set(filter(Path.is_file, files))

    def downloads(self) -> set[Path]:
        if not self.repo:
            return set()
        if self.is_conversion:
            return hub_cache.checkpoint_files(self.repo, self.commit)
        here = hub_cache.files_in(self._snapshot)
        noted = {kind: name for kind, (_, name) in self.companions.items()}
        # The first release noted no image encoder, though one may have been fetched since.
        names = {"mmproj": mmproj_of(self.file or "", list(here)), **noted}.values()
        return {path for name, path in here.items() if path in self.files or name in names}

    @property
    def _snapshot(self) -> Path:
        snapshot = hub_cache.snapshot_of(self.files[0], self.repo or "")
        assert snapshot is not None
        return snapshot


def _is_ours(file: Path, folder: Path) -> bool:
    return file.parent == folder and bool(_CONVERSION.fullmatch(file.name))


def entries(folder: Path) -> list[Entry]:
    """Those of one repository or local checkpoint. A conversion counts even if no record leads to it."""
    conversions = (path for path in sorted(folder.glob("*.gguf")) if _is_ours(path, folder))
    models, leftovers = {path: Entry(folder, [path]) for path in conversions}, []
    for record in cache.records(folder):
        entry = Entry(folder, record.files, record.companions, [record.path])
        first = record.files[0]
        if not (_is_ours(first, folder) or hub_cache.snapshot_of(first, entry.repo or "")):
            continue
        if record.path.suffix == ".left" or not all(map(Path.is_file, record.files)):
            entry.is_leftover = True
            leftovers.append(entry)
        elif (known := models.setdefault(first, entry)) is not entry:
            known.records.append(record.path)
            known.companions |= record.companions
    return [*models.values(), *leftovers]


def select(source: str | os.PathLike[str], mix: str | None, revision: str | None) -> list[Entry]:
    """The model that a source names, at all commits unless it has a revision, and its leftovers."""
    path = user_path(source).absolute()
    if revision is None:
        found = entries(cache.local_folder(path))  # the checkpoint itself may be gone
        found += [each for folder in cache.folders() for each in entries(folder) if each.files[0] == path]
        if found:
            return [each for each in found if mix in (None, each.mix)]
    if (place := hub_source(source, revision)) is None:
        return []
    wanted = cache.repo_folder(place.repo).name.casefold()
    for folder in sorted(cache.folders(), key=lambda each: each != cache.repo_folder(place.repo)):
        if folder.name.casefold() == wanted and (found := _named(entries(folder), place, mix, revision)):
            return found
    return []


def _named(found: list[Entry], source: HubSource, quantize: str | None, revision: str | None) -> list[Entry]:
    needed = {file for each in found if not each.is_leftover for file in each.downloads()}
    if revision or source.revision != "main":
        commits = {each.commit for each in found if each.requests(source.revision)}
        found = [each for each in found if each.commit in commits or each.commit.startswith(source.revision)]
    if quantize:
        found = [each for each in found if each.is_conversion and each.mix in (quantize, "")]
    live = [each for each in found if not each.is_leftover]
    leftovers = [each for each in found if each.is_leftover]
    findable = [each for each in leftovers if each.downloads() - needed]
    # What this very name led to comes first, so that a repeated command never moves on to another mix.
    groups = [
        (group, {each.variant for each in group if each.answers(source, quantize)})
        for group in (live, findable)
    ]
    for group, variants in [*groups, *((group, _variants(group, source)) for group in (live, findable))]:
        if chosen := [each for each in group if each.variant in variants]:
            if group is live and len(variants) > 1:
                names = ", ".join(sorted({each.full_name for each in chosen}))
                raise LlamacoreError(f"{source.repo} stands for several cached models; name one of {names}")
            files = {each.file for each in chosen}
            return (chosen if group is live else []) + [each for each in leftovers if each.file in files]
    return []


def _variants(found: list[Entry], source: HubSource) -> set[str | None]:
    if source.file:
        return {part_names(source.file)[0]}
    if source.mix:
        files = models([each.file for each in found if each.file], source.mix)
        return {each.variant for each in found if each.variant in (source.mix, "", *files)}
    return {each.variant for each in found}

"""`pull`, `list` and `rm`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import llamacore
from llamacore.cli import flags, texts


def pull(args: Namespace) -> None:
    """Download and convert a model, or update it."""
    [source] = flags.sources(args)
    before = {model.path for model in llamacore.cached_models()}
    model = llamacore.pull(
        source,
        quantize=args.quantize,
        revision=args.revision,
        mmproj=not args.no_mmproj,
        draft_head=not args.no_draft_head,
        remove_downloads=partial(_consent, args, f"An earlier version of {source}"),
        threads=flags.threads(args.threads),
    )
    size = _size(sum((*model.downloads.values(), *model.conversions.values())))
    facts = ", ".join(filter(None, [model.mix, model.commit and f"commit {model.commit[:7]}", size]))
    texts.say(f"{model.name} is {'up to date' if model.path in before else 'pulled'} ({facts})")
    print(model.path)


def list_(args: Namespace) -> None:
    """Show the models that llamacore has downloaded or converted."""
    models = llamacore.cached_models()
    if args.json:
        fields = ("name", "mix", "commit", "path", "downloads", "conversions")
        print(json.dumps([{name: _for_json(getattr(model, name)) for name in fields} for model in models]))
        return
    if not models:
        texts.say("There are no cached models. To get one, run: llamacore pull ORG/REPO")
        return
    rows = [["NAME", "MIX", "COMMIT", "DOWNLOAD", "CONVERSION"]]
    files: dict[Path, int] = {}
    for model in models:
        sizes = (_size(sum(each.values())) if each else "-" for each in (model.downloads, model.conversions))
        rows.append([texts.harmless(model.name), model.mix or "-", (model.commit or "-")[:7], *sizes])
        files |= {
            path.resolve(): size for path, size in (*model.downloads.items(), *model.conversions.items())
        }
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<<>>", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells), flush=True)
    texts.say(f"{_size(sum(files.values()))} in all")


def rm(args: Namespace) -> None:
    """Remove a model's conversion, and ask whether to remove its download."""
    for source in flags.sources(args):
        consent = partial(_consent, args, source)
        freed = llamacore.remove_model(
            source, quantize=args.quantize, revision=args.revision, remove_downloads=consent
        )
        print(f"removed {source}, and freed {_size(freed)}", flush=True)


def _consent(args: Namespace, what: str, files: Mapping[Path, int]) -> bool:
    texts.say(f"{what} came from these files in the Hugging Face cache, which other programs may use:")
    shown = None
    for file, size in files.items():
        commit = next(folder for folder in file.parents if folder.parent.name == "snapshots")
        if commit != shown:
            texts.say(f"  {commit}")
            shown = commit
        texts.say(
            f"{_size(size) if size or not file.stat().st_size else 'shared':>12}  {file.relative_to(commit)}"
        )
    total = _size(sum(files.values()))
    if args.yes:
        return True
    if not args.keep_downloads and texts.is_terminal(sys.stdin) and texts.is_terminal(sys.stderr):
        print(f"Remove them, and free {total}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return True
    texts.say(f"They are kept. To remove them and free {total}, run the command again with --yes.")
    return False


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def _for_json(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(path): size for path, size in value.items()}
    return None if value is None else str(value)


def _add_consent(parser: ArgumentParser, files: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("-y", "--yes", action="store_true", help=f"remove {files} without asking")
    group.add_argument("--keep-downloads", action="store_true", help="keep them without asking")


def _pull_flags(parser: ArgumentParser) -> None:
    flags.add_source(parser)
    parser.add_argument("--quantize", metavar="MIX", help="what a checkpoint is converted to (Q8_0)")
    parser.add_argument("--revision", help=flags.REVISION_HELP)
    parser.add_argument("--no-mmproj", action="store_true", help="leave the image encoder out")
    parser.add_argument("--no-draft-head", action="store_true", help="leave the draft head out")
    flags.add_threads(parser)
    _add_consent(parser, "an earlier version's downloads")


def _list_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every file and its size, as JSON")


def _rm_flags(parser: ArgumentParser) -> None:
    flags.add_source(parser, repeated=True)
    parser.add_argument("--quantize", metavar="MIX", help="only this conversion of a checkpoint")
    parser.add_argument("--revision", help="only this branch, tag or commit")
    _add_consent(parser, "its downloads")


COMMANDS = ((pull, _pull_flags), (list_, _list_flags), (rm, _rm_flags))

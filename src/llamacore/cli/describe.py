"""`tokenize`, `inspect` and `info`."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

from llamacore import Device, DeviceError, ModelInfo, Tokenizer, devices, model_info, self_test, system_info
from llamacore.cli import flags, texts

_SHOWN_CHARACTERS = 80


def tokenize(args: Namespace) -> None:
    """Show the tokens of a text."""
    text, tokenizer = texts.read_prompt(args), Tokenizer(_header(args).metadata)
    ids = tokenizer.encode(text, add_special=not args.no_bos, parse_special=not args.no_parse_special)
    if args.ids:
        print(ids)
        return
    for token in ids:
        print(f"{token:6} -> {tokenizer.piece(token, special=True).decode(errors='backslashreplace')!r}")


def inspect(args: Namespace) -> None:
    """Show a GGUF file's keys and tensors, without loading its weights."""
    file = _header(args)
    tensors = [{"name": t.name, "type": t.format, "shape": t.shape, "bytes": t.nbytes} for t in file.tensors]
    if args.json:
        facts = {"path": str(file.path), "version": file.version, "metadata": file.metadata}
        print(json.dumps(facts | {"tensors": tensors}))
        return
    parameters = sum(math.prod(tensor.shape) for tensor in file.tensors)
    size = sum(tensor.nbytes for tensor in file.tensors)
    kinds = Counter(tensor.format for tensor in file.tensors)
    print(f"{file.path}: GGUF version {file.version}, {parameters:,} parameters in {size:,} bytes")
    print(f"{len(tensors)} tensors{''.join(f', {count} {kind}' for kind, count in kinds.most_common())}\n")
    for key, value in file.metadata.items():
        print(f"{_printable(key)} = {_brief(value)}")
    for tensor in file.tensors if args.tensors else ():
        print(f"{_printable(tensor.name):40} {tensor.format:8} {' x '.join(map(str, tensor.shape))}")


def info(args: Namespace) -> None:
    """Show the version, and what llamacore finds on this machine."""
    found = devices()
    facts = system_info() | {"devices": [str(device) for device in found]}
    if args.device and not args.self_test:
        raise ValueError("--device names what --self-test tests, and needs it")
    tested = [args.device] if args.device else [each.id for each in found if each.is_gpu and args.self_test]
    if args.json:
        reports = {name: self_test(name) for name in tested}
        print(json.dumps(facts | ({"self_test": reports} if args.self_test else {})))
    else:
        for key, value in facts.items():
            print(f"{key}: {', '.join(value) if isinstance(value, list) else value}", flush=True)
        reports = {name: _show_self_test(name, found) for name in tested}
        if args.self_test and not tested:
            print("self-test: there is no GPU to test")
    if failed := [name for name, checks in reports.items() if any(fault for _, fault in checks)]:
        raise DeviceError(f"the self-test of {' and '.join(failed)} found faults")


def _show_self_test(name: str, found: list[Device]) -> list[tuple[str, str | None]]:
    for device in found:
        if device.id in (name, f"{name}:0"):
            print(f"\n{device}, {device.driver}, {device.memory / 2**30:.1f} GiB", flush=True)
    checks = self_test(name)
    faults = [fault for _, fault in checks if fault]
    passed = Counter(what.partition("(")[2].rstrip(")") or "others" for what, fault in checks if not fault)
    print(f"  {len(checks) - len(faults)} of {len(checks)} checks passed")
    print(*(f"  passed: {kind}: {count}" for kind, count in passed.items()), sep="\n")
    print("".join(f"  FAILED: {fault}\n" for fault in faults), end="")
    return checks


def _header(args: Namespace) -> ModelInfo:
    return model_info(flags.sources(args)[0])


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        more = f", ... {len(value):,} in all" if len(value) > 4 else ""
        return f"[{', '.join(map(_brief, value[:4]))}{more}]"
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print all of it, as JSON")


def _tokenize_flags(parser: ArgumentParser) -> None:
    flags.add_source(parser)
    texts.add_prompt(parser)
    parser.add_argument("--ids", action="store_true", help="print only a list of ids")
    parser.add_argument("--no-bos", action="store_true", help="add no special tokens")
    parser.add_argument(
        "--no-parse-special", action="store_true", help="treat control tokens' spellings as text"
    )


def _inspect_flags(parser: ArgumentParser) -> None:
    flags.add_source(parser)
    _add_json(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")


def _info_flags(parser: ArgumentParser) -> None:
    _add_json(parser)
    parser.add_argument("--self-test", action="store_true", help="compare each GPU's kernels with the CPU")
    parser.add_argument("-dev", "--device", help="test only this one, which may be a processor under OpenCL")


COMMANDS = ((tokenize, _tokenize_flags), (inspect, _inspect_flags), (info, _info_flags))

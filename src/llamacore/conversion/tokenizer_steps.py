"""What the steps around the model in tokenizer.json come to in GGUF's terms."""

import base64
import json
from typing import NamedTuple

from llamacore.conversion.folder import Json
from llamacore.errors import UnsupportedModelError
from llamacore.text.tokenizers.scheme import SPACE


class Frame(NamedTuple):
    """The tokens put before a text, after it, and between the two of a pair."""

    before: list[str]
    after: list[str]
    between: list[str]


def flatten(stage: Json | None, key: str) -> list[Json]:
    """A stage of the pipeline as a flat list."""
    if stage is None:
        return []
    return [step for part in stage[key] for step in flatten(part, key)] if key in stage else [stage]


def unsupported_step(step: Json) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"tokenizer.json has a step that GGUF cannot express: {json.dumps(step)[:200]}"
    )


def read_frame(processors: list[Json]) -> Frame | None:
    for step in processors:
        if step["type"] == "TemplateProcessing":
            before, after = _around_texts(step["single"])
            pair = _around_texts(step.get("pair") or [])
            return Frame(before, after, pair[1] if len(pair) == 3 else [])
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            end = [step["sep"][0]]
            return Frame([step["cls"][0]], end, end if step["type"] == "BertProcessing" else end * 2)
        if step["type"] != "ByteLevel":
            raise unsupported_step(step)
    return None


def _around_texts(template: list[Json]) -> list[list[str]]:
    runs: list[list[str]] = [[]]
    for part in template:
        if "SpecialToken" in part:
            runs[-1].append(part["SpecialToken"]["id"])
        else:
            runs.append([])
    return runs


def has_space_prefix(steps: list[Json]) -> bool:
    """For BPE on characters, whose steps may do nothing but mark spaces."""
    prefix = marks_spaces = False
    for step in steps:
        if step == {"type": "Prepend", "prepend": SPACE}:
            prefix = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step.get("split"):
            marks_spaces = True
            prefix |= _prepends(step)
        # Gemma cuts at spaces when none is left.
        elif not (marks_spaces and step["type"] == "Split" and step["pattern"] == {"String": " "}):
            raise unsupported_step(step)
    if not marks_spaces:
        raise _unmarked_spaces()
    return prefix


def read_unigram_steps(steps: list[Json]) -> tuple[dict[str, bool], bytes]:
    """The flags and the character map, from the steps that transformers makes of a SentencePiece model."""
    flags, charsmap = {"remove_extra_whitespaces": False}, b""
    for step in steps:
        match step:
            case {"type": "Precompiled"} if not charsmap:
                charsmap = base64.b64decode(step["precompiled_charsmap"] or "", validate=True)
            case {"type": "NFC"} if not charsmap:
                flags["normalizer.nfc"] = True
            case {"type": "WhitespaceSplit"} | {
                "type": "Replace",
                "pattern": {"Regex": " {2,}"},
                "content": " " | "▁",
            }:
                flags["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "replacement": "▁"}:
                flags["add_space_prefix"] = _prepends(step)
            case {"type": "Strip"} if any(other["type"] == "Replace" for other in steps):
                pass  # a part of removing extra whitespace
            case _:
                raise unsupported_step(step)
    if "add_space_prefix" not in flags:
        raise _unmarked_spaces()
    return flags, charsmap


def _prepends(metaspace: Json) -> bool:
    return metaspace.get("prepend_scheme") != "never" and bool(metaspace.get("add_prefix_space", True))


def _unmarked_spaces() -> UnsupportedModelError:
    return UnsupportedModelError(f"tokenizer.json does not turn spaces into {SPACE}, as GGUF needs")

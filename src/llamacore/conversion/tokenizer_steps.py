"""What the steps around the model in tokenizer.json come to in GGUF's terms."""

import base64
import json
from typing import NamedTuple, TypeAlias

from llamacore.conversion.folder import Json
from llamacore.errors import UnsupportedModelError
from llamacore.text.tokenizers.pretokenizers import PRE_TOKENIZERS
from llamacore.text.tokenizers.scheme import SPACE

Flags: TypeAlias = dict[str, bool | str]  # keys under "tokenizer.ggml."

_CONVERTIBLE = "gpt-2 smollm bloom llama-bpe qwen2 qwen35 tekken gpt-4o deepseek-coder deepseek-v3"
_NAMES = {PRE_TOKENIZERS[name].patterns: name for name in _CONVERTIBLE.split()}
# Falcon's tokenizer.json also splits off digits. No token joins a digit to anything else, so GGUF omits that.
_FALCON = PRE_TOKENIZERS["falcon"].patterns
_NAMES[(*_FALCON[:2], r"\p{N}+", "[0-9]" * 3)] = "falcon"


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


def pretokenizer_name(steps: list[Json], ignore_merges: bool) -> str:
    """The name under which GGUF knows a byte-level tokenizer's way of splitting text."""
    name = _NAMES.get(tuple(pattern for step in steps for pattern in _patterns(step)))
    if name is None:
        raise UnsupportedModelError(
            f"tokenizer.json has a pre-tokenizer that is none of {', '.join(_NAMES.values())}, "
            f"so a GGUF file would split text wrongly: {json.dumps(steps)}"
        )
    if name == "llama-bpe" and not ignore_merges:
        return "dbrx"
    # GPT-4o's vocabulary is published with either setting, under the one name.
    if ignore_merges != PRE_TOKENIZERS[name].whole_words and name != "gpt-4o":
        raise UnsupportedModelError(
            f"tokenizer.json sets ignore_merges to {ignore_merges}, "
            f"and GGUF implies the opposite for the {name} pre-tokenizer"
        )
    return name


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return list(PRE_TOKENIZERS["gpt-2"].patterns) if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [r"\p{N}" if step.get("individual_digits") else r"\p{N}+"]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_FALCON[0]]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            # Keeping only the matches is the same as isolating them, for patterns that match all text.
            step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"])
        ):
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    return ["unknown"]


def read_bpe_steps(steps: list[Json]) -> Flags:
    """The flags of a BPE on characters, whose steps may do nothing but mark spaces."""
    flags: Flags = {"add_space_prefix": False}
    marks_spaces = False
    for step in steps:
        if step == {"type": "Prepend", "prepend": SPACE}:
            flags["add_space_prefix"] = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step.get("split"):
            marks_spaces = True
            if _prepends(step) and not flags["add_space_prefix"]:
                flags = {"add_space_prefix": True, "prepend_scheme": step.get("prepend_scheme") or "always"}
        # Gemma cuts at spaces when none is left.
        elif not (marks_spaces and step["type"] == "Split" and step["pattern"] == {"String": " "}):
            raise unsupported_step(step)
    if not marks_spaces:
        raise _unmarked_spaces()
    return flags


def read_unigram_steps(steps: list[Json]) -> tuple[Flags, bytes]:
    """The flags and the character map, from the steps that transformers makes of a SentencePiece model."""
    flags: Flags = {"remove_extra_whitespaces": False}
    charsmap = b""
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

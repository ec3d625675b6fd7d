"""The tokens of a checkpoint, from tokenizer.json or SentencePiece's tokenizer.model."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import TokenType

from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.files.folder import Json, parsing, read_json
from llamacore.files.pretokenizers import pretokenizer_name

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass
class Token:
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


@dataclass
class Vocabulary:
    tokens: dict[int, Token]
    pre: str | None = None  # the pre-tokenizer of byte-level BPE; None for SentencePiece
    merges: list[str] = field(default_factory=list)
    space_prefix: bool = False
    added: list[Json] = field(default_factory=list)  # as in tokenizer.json
    frame: tuple[list[str], list[str]] | None = None  # the tokens put before and after a text, if stated


def read_vocabulary(folder: Path) -> Vocabulary:
    if (folder / "tokenizer.json").exists():
        with parsing(folder / "tokenizer.json"):
            return _from_json(read_json(folder / "tokenizer.json"), folder / "tokenizer.model")
    if (folder / "tokenizer.model").exists():
        return _from_sentencepiece(folder / "tokenizer.model")
    raise ModelFileError(f"{folder} has neither tokenizer.json nor tokenizer.model; copy in the model's own")


def _from_json(spec: Json, sentencepiece: Path) -> Vocabulary:
    model = spec["model"]
    if model.get("type", "BPE") != "BPE":
        raise UnsupportedModelError(f"tokenizer.json has a {model['type']} model; only BPE is converted")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UnsupportedModelError(f"tokenizer.json sets {key}, which GGUF cannot express")
    vocabulary = Vocabulary(
        {index: Token(text) for text, index in model["vocab"].items()},
        merges=[pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
        added=list(spec.get("added_tokens") or []),
        frame=_frame(_steps(spec.get("post_processor"), "processors")),
    )
    normalizers = _steps(spec.get("normalizer"), "normalizers")
    splitters = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        for step in normalizers:
            if step["type"] != "NFC":  # which leaves nearly all real text as it is
                raise _unsupported_step(step)
        vocabulary.pre = pretokenizer_name(splitters, bool(model.get("ignore_merges")))
        return vocabulary

    if not model.get("byte_fallback"):
        raise UnsupportedModelError(
            "tokenizer.json is neither byte-level nor has byte_fallback, as GGUF needs"
        )
    vocabulary.space_prefix = _has_space_prefix(normalizers + splitters)
    if sentencepiece.exists():
        scores = {piece.piece: piece.score for piece in _read_proto(sentencepiece).pieces}
    else:
        scores = _scores_from_merges(vocabulary)
    lowest = min(scores.values(), default=0.0) - 1
    for token in vocabulary.tokens.values():
        token.score = scores.get(token.text, lowest)
        if _BYTE.fullmatch(token.text):
            token.kind = TokenType.BYTE
        elif token.text == (model.get("unk_token") or "<unk>"):
            token.kind = TokenType.UNKNOWN
    return vocabulary


def _steps(stage: Json | None, key: str) -> list[Json]:
    """A stage of the pipeline as a flat list."""
    if stage is None:
        return []
    return [step for part in stage[key] for step in _steps(part, key)] if key in stage else [stage]


def _frame(processors: list[Json]) -> tuple[list[str], list[str]] | None:
    for step in processors:
        if step["type"] == "TemplateProcessing":
            texts = [part.get("SpecialToken", {}).get("id") for part in step["single"]]
            return texts[: texts.index(None)], texts[texts.index(None) + 1 :]
        if step["type"] != "ByteLevel":
            raise _unsupported_step(step)
    return None


def _has_space_prefix(steps: list[Json]) -> bool:
    prefix = marks_spaces = False
    for step in steps:
        if step == {"type": "Prepend", "prepend": _SPACE}:
            prefix = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == _SPACE and not step.get("split"):
            marks_spaces = True
            prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        else:
            raise _unsupported_step(step)
    if not marks_spaces:
        raise UnsupportedModelError(f"tokenizer.json does not turn spaces into {_SPACE}, as GGUF needs")
    return prefix


def _scores_from_merges(vocabulary: Vocabulary) -> dict[str, float]:
    """SentencePiece joins any two tokens that form a third, the best score first.

    That equals the merges only if they list every such pair, as those made from a SentencePiece model do.
    """
    merges = set(vocabulary.merges)
    texts = {token.text for token in vocabulary.tokens.values()}
    for text in sorted(texts - {token["content"] for token in vocabulary.added}):
        for left, right in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
            if left in texts and right in texts and f"{left} {right}" not in merges:
                raise UnsupportedModelError(
                    f"tokenizer.json never merges {left!r} with {right!r}, but SentencePiece would; "
                    "add the model's tokenizer.model to the checkpoint"
                )
    scores: dict[str, float] = {}
    for merge in vocabulary.merges:
        scores.setdefault(merge.replace(" ", ""), -float(len(scores)))
    return scores


def _unsupported_step(step: Json) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"tokenizer.json has a step that GGUF cannot express: {json.dumps(step)[:200]}"
    )


def _from_sentencepiece(path: Path) -> Vocabulary:
    proto = _read_proto(path)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    for feature, present in {
        "a model type other than BPE": trainer.model_type != trainer.BPE,
        "no byte_fallback": not trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalization {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
    }.items():
        if present:
            raise UnsupportedModelError(f"{path} has {feature}, which GGUF's llama tokenizer cannot express")
    # GGUF numbers the kinds of token as SentencePiece does.
    tokens = [Token(piece.piece, TokenType(piece.type), piece.score) for piece in proto.pieces]
    return Vocabulary(dict(enumerate(tokens)), space_prefix=normalizer.add_dummy_prefix)


def _read_proto(path: Path) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2

    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        # The specs come after the pieces, so a file cut between two fields lacks the last of them.
        if proto.pieces and proto.HasField("normalizer_spec"):
            return proto
    except DecodeError:
        pass
    raise ModelFileError(f"{path} is cut short or not a SentencePiece model; download it again")

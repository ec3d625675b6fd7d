"""The tokens of a checkpoint, from tokenizer.json or from the older files that stand in for it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import TokenType

from llamacore.conversion.folder import CONFIG, TOKENIZER_CONFIG, Json, parsing, read_json
from llamacore.conversion.tokenizer_steps import (
    Flags,
    Frame,
    flatten,
    pretokenizer_name,
    read_bpe_steps,
    read_frame,
    read_unigram_steps,
    unsupported_step,
)
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.text_file import read_text
from llamacore.text.tokenizers.pretokenizers import PRE_TOKENIZERS
from llamacore.text.tokenizers.scheme import SPACE
from llamacore.text.tokenizers.spm import is_sound_charsmap
from llamacore.text.tokenizers.wordpiece import LONGEST_WORD

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# vocab.json does not say how text is split, so that goes by the tokenizer's class.
_PRE_BY_CLASS = {"gpt2": "gpt-2", "roberta": "roberta-bpe", "qwen2": "qwen2", "qwen3_5": "qwen35"}
_ROBERTA_FRAME = Frame(["<s>"], ["</s>"], ["</s>", "</s>"])
_ROBERTA_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


@dataclass
class Token:
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


@dataclass
class CheckpointVocabulary:
    model: str  # as in tokenizer.ggml.model
    tokens: dict[int, Token]
    pre: str | None = None  # the pre-tokenizer of byte-level BPE
    merges: list[str] = field(default_factory=list)
    flags: Flags = field(default_factory=dict)
    charsmap: bytes = b""  # how Unigram normalizes text
    added: list[Json] = field(default_factory=list)  # as in tokenizer.json
    frame: Frame | None = None  # if stated


def read_vocabulary(folder: Path) -> CheckpointVocabulary:
    readers = {
        "tokenizer.json": _from_json,
        "tokenizer.model": _from_sentencepiece,
        "sentencepiece.bpe.model": _from_xlm_roberta,
        "vocab.txt": _from_word_list,
        "vocab.json": _from_merge_list,
    }
    for name, read in readers.items():
        if (folder / name).exists():
            with parsing(folder / name):
                vocabulary = read(folder / name)
                if vocabulary.charsmap and not is_sound_charsmap(vocabulary.charsmap):
                    raise ValueError("its precompiled_charsmap is cut short or points outside itself")
                return vocabulary
    raise ModelFileError(f"{folder} has neither {' nor '.join(readers)}; copy in the model's own tokenizer")


def read_settings(folder: Path) -> Json:
    stated = read_json(folder / TOKENIZER_CONFIG)
    mapped = read_json(folder / "special_tokens_map.json")
    # As in transformers, the map has the last word only in the layout before added_tokens_decoder.
    return mapped | stated if "added_tokens_decoder" in stated else stated | mapped


def token_text(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _model_type(folder: Path) -> str:
    return str(read_json(folder / CONFIG).get("model_type"))


def _as_added(texts: tuple[str, ...], ids: dict[str, int]) -> list[Json]:
    return [{"id": ids[text], "content": text, "special": True} for text in texts if text in ids]


def _from_json(path: Path) -> CheckpointVocabulary:
    spec, folder = read_json(path), path.parent
    model = spec["model"]
    steps = flatten(spec.get("normalizer"), "normalizers") + flatten(
        spec.get("pre_tokenizer"), "pretokenizers"
    )
    # Older files leave the type out.
    kind = model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )
    if kind == "BPE":
        vocabulary = _bpe(model, steps, folder)
    elif kind == "WordPiece":
        vocabulary = _wordpiece(model, steps, folder)
    elif kind == "Unigram":
        vocabulary = _unigram(model, steps)
    else:
        raise UnsupportedModelError(
            f"tokenizer.json has a {kind} model; only BPE, WordPiece and Unigram are converted"
        )
    vocabulary.added = list(spec.get("added_tokens") or [])
    vocabulary.frame = read_frame(flatten(spec.get("post_processor"), "processors"))
    if vocabulary.pre == "gpt-2" and vocabulary.frame == _ROBERTA_FRAME:
        vocabulary.pre = "roberta-bpe"
    if vocabulary.model == "llama":
        _score(vocabulary, folder / "tokenizer.model")
    return vocabulary


def _bpe(model: Json, steps: list[Json], folder: Path) -> CheckpointVocabulary:
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UnsupportedModelError(f"tokenizer.json sets {key}, which GGUF cannot express")
    tokens = {index: Token(text) for text, index in model["vocab"].items()}
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    if any(step["type"] == "ByteLevel" for step in steps):
        composes, whole_words = steps[0]["type"] == "NFC", bool(model.get("ignore_merges"))
        pre = pretokenizer_name(steps[composes:], whole_words)
        flags: Flags = {"normalizer.nfc": composes} if composes or PRE_TOKENIZERS[pre].composes else {}
        if whole_words != PRE_TOKENIZERS[pre].whole_words:
            flags["ignore_merges"] = whole_words
        return CheckpointVocabulary(
            "gpt2", tokens, "mpt" if pre == "gpt-2" and composes else pre, merges, flags
        )

    if not model.get("byte_fallback"):
        raise UnsupportedModelError(
            "tokenizer.json is neither byte-level nor has byte_fallback, as GGUF needs"
        )
    for token in tokens.values():
        if _BYTE.fullmatch(token.text):
            token.kind = TokenType.BYTE
        elif token.text == (model.get("unk_token") or "<unk>"):
            token.kind = TokenType.UNKNOWN
    flags = read_bpe_steps(steps)
    if not _model_type(folder).startswith("gemma4") or flags["add_space_prefix"]:
        return CheckpointVocabulary("llama", tokens, merges=merges, flags=flags)
    if mixed := [token.text for token in tokens.values() if "\n" in token.text and token.text.strip("\n")]:
        raise UnsupportedModelError(
            f"tokenizer.json has the token {mixed[0]!r}, and GGUF's gemma4 tokenizer cuts at every line end"
        )
    if sum(token.kind == TokenType.BYTE for token in tokens.values()) < 256:
        raise UnsupportedModelError("tokenizer.json lacks some of the byte tokens <0x00> to <0xFF>")
    return CheckpointVocabulary("gemma4", tokens, merges=merges, flags=flags)


def _score(vocabulary: CheckpointVocabulary, sentencepiece: Path) -> None:
    """Replace the merges by the scores that SentencePiece goes by."""
    if sentencepiece.exists():
        scores = {piece.piece: piece.score for piece in _read_proto(sentencepiece).pieces}
    else:
        scores = _scores_from_merges(vocabulary)
    lowest = min(scores.values(), default=0.0) - 1
    for token in vocabulary.tokens.values():
        token.score = scores.get(token.text, lowest)
    vocabulary.merges = []


def _scores_from_merges(vocabulary: CheckpointVocabulary) -> dict[str, float]:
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


def _unigram(model: Json, steps: list[Json]) -> CheckpointVocabulary:
    if model.get("byte_fallback") or model.get("unk_id") is None:
        raise UnsupportedModelError(
            "tokenizer.json has a Unigram model with byte_fallback or no unk_id, which GGUF cannot express"
        )
    tokens = {index: Token(text, score=float(score)) for index, (text, score) in enumerate(model["vocab"])}
    tokens[model["unk_id"]].kind = TokenType.UNKNOWN
    flags, charsmap = read_unigram_steps(steps)
    return CheckpointVocabulary("t5", tokens, flags=flags, charsmap=charsmap)


def _wordpiece(model: Json, steps: list[Json], folder: Path) -> CheckpointVocabulary:
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise unsupported_step({"WordPiece after": steps})
    # As in transformers, tokenizer_config.json overrides the normalizer.
    settings = read_settings(folder)
    lowercase = bool(settings.get("do_lower_case", steps[0].get("lowercase", True)))
    strip_accents = settings.get("strip_accents", steps[0].get("strip_accents"))
    stated = model | steps[0] | settings
    for key, needed in {
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": LONGEST_WORD,
        "clean_text": True,
        "handle_chinese_chars": True,
        "tokenize_chinese_chars": True,
    }.items():
        if stated.get(key, needed) != needed:
            raise UnsupportedModelError(
                f"The tokenizer sets {key} to {stated[key]!r}, and GGUF's WordPiece implies {needed!r}"
            )
    # GGUF marks the tokens that begin a word, and BERT marks the others.
    tokens = {
        index: Token(text[2:] if text.startswith("##") and text != "##" else SPACE + text)
        for text, index in model["vocab"].items()
    }
    tokens[model["vocab"][model["unk_token"]]] = Token(model["unk_token"], TokenType.UNKNOWN)
    flags: Flags = {
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else bool(strip_accents),
    }
    return CheckpointVocabulary("bert", tokens, flags=flags)


def _from_word_list(path: Path) -> CheckpointVocabulary:
    """vocab.txt has a token on each line, and leaves the rest to BERT's defaults."""
    lines = read_text(path).removesuffix("\n").split("\n")
    ids = {text: index for index, text in enumerate(lines)}
    settings = read_settings(path.parent)
    named = {
        role: token_text(settings.get(f"{role}_token") or f"[{role.upper()}]")
        for role in ("unk", "cls", "sep", "pad", "mask")
    }
    steps = [{"type": "BertNormalizer"}, {"type": "BertPreTokenizer"}]
    vocabulary = _wordpiece({"vocab": ids, "unk_token": named["unk"]}, steps, path.parent)
    vocabulary.added = _as_added(tuple(named.values()), ids)
    vocabulary.frame = Frame([named["cls"]], [named["sep"]], [named["sep"]])
    return vocabulary


def _from_merge_list(path: Path) -> CheckpointVocabulary:
    """vocab.json and merges.txt, of a byte-level BPE."""
    folder, settings = path.parent, read_settings(path.parent)
    stated = str(settings.get("tokenizer_class") or _model_type(folder))
    pre = _PRE_BY_CLASS.get(stated.lower().removesuffix("fast").removesuffix("tokenizer"))
    if pre is None or settings.get("add_prefix_space") or not (folder / "merges.txt").exists():
        raise UnsupportedModelError(
            f"{path} is converted only with a merges.txt, without add_prefix_space, and for the tokenizer "
            f"classes {', '.join(_PRE_BY_CLASS)} (this is {stated}); add the model's tokenizer.json"
        )
    ids = read_json(path)
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    vocabulary = CheckpointVocabulary(
        "gpt2", {index: Token(text) for text, index in ids.items()}, pre, merges
    )
    if pre == "roberta-bpe":
        vocabulary.added, vocabulary.frame = _as_added(_ROBERTA_SPECIALS, ids), _ROBERTA_FRAME
    else:
        vocabulary.added = _as_added(("<|endoftext|>",), ids)
    if pre.startswith("qwen"):
        vocabulary.flags["normalizer.nfc"] = True
    return vocabulary


def _from_sentencepiece(path: Path) -> CheckpointVocabulary:
    proto = _read_proto(path)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    merges = trainer.model_type == trainer.BPE
    for feature, present in {
        "a model type other than BPE and Unigram": not merges and trainer.model_type != trainer.UNIGRAM,
        "BPE without byte_fallback": merges and not trainer.byte_fallback,
        "Unigram with byte_fallback": not merges and trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"BPE with the normalization {normalizer.name}": merges and normalizer.precompiled_charsmap,
        "BPE with remove_extra_whitespaces": merges and normalizer.remove_extra_whitespaces,
    }.items():
        if present:
            raise UnsupportedModelError(f"{path} has {feature}, which GGUF cannot express")
    # GGUF numbers the kinds of token as SentencePiece does.
    tokens = dict(enumerate(Token(piece.piece, TokenType(piece.type), piece.score) for piece in proto.pieces))
    flags = {"add_space_prefix": normalizer.add_dummy_prefix}
    if merges:
        if normalizer.add_dummy_prefix and read_settings(path.parent).get("legacy") is False:
            flags["prepend_scheme"] = "first"
        return CheckpointVocabulary("llama", tokens, flags=flags)
    flags["remove_extra_whitespaces"] = normalizer.remove_extra_whitespaces
    return CheckpointVocabulary("t5", tokens, flags=flags, charsmap=normalizer.precompiled_charsmap)


def _from_xlm_roberta(path: Path) -> CheckpointVocabulary:
    """XLM-R puts four special tokens in place of the model's three, and a mask at the end."""
    stated = str(read_settings(path.parent).get("tokenizer_class") or _model_type(path.parent))
    if not stated.lower().replace("-", "").startswith("xlmroberta"):
        raise UnsupportedModelError(
            f"{path} is converted only for XLM-RoBERTa (this is {stated}); add the model's tokenizer.json"
        )
    vocabulary = _from_sentencepiece(path)
    bos, pad, eos, unknown, mask = (Token(text, TokenType.CONTROL) for text in _ROBERTA_SPECIALS)
    unknown.kind = TokenType.UNKNOWN
    vocabulary.tokens = dict(enumerate([bos, pad, eos, unknown, *list(vocabulary.tokens.values())[3:], mask]))
    vocabulary.frame = _ROBERTA_FRAME
    return vocabulary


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

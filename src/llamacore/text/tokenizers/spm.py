"""Vocabularies that the sentencepiece library encodes: BPE by score (`llama`), and Unigram (`t5`).

The library takes only a serialized ModelProto. Writing its few fields here spares importing protobuf.
"""

import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from llamacore.text.tokenizers.scheme import SPACE, Encode, Scheme
from llamacore.text.tokenizers.vocabulary import BYTE, NORMAL, UNKNOWN, Keys, Vocabulary, damaged

BYTE_SPELLINGS = tuple(f"<0x{byte:02X}>" for byte in range(256))

_RESERVED = frozenset({"", "<unk>", *BYTE_SPELLINGS})
_SCORE_AND_TYPE = struct.Struct("<BfBB")
# TrainerSpec: model_type (3) = UNIGRAM; or BPE, with byte_fallback (35) = true.
_UNIGRAM = b"\x18\x01"
_BPE = b"\x18\x02" + b"\x98\x02\x01"


class SentencePiece(Scheme):
    """Merges the neighbours that form the best-scoring token; what is left falls back to byte tokens."""

    def __init__(self, keys: Keys) -> None:
        self.vocabulary = Vocabulary(keys, {"unknown": 0, "bos": 1, "eos": 2}, default_add_bos=True)
        self.adds_prefix_space = keys.scalar("add_space_prefix", True)
        # The rule of a Metaspace step in tokenizer.json, which never adds a second space.
        self._prepend_scheme = keys.scalar("prepend_scheme", "")
        if self._prepend_scheme not in ("", "always", "first"):
            raise damaged("prepend_scheme", f"is {self._prepend_scheme!r}, not 'always' or 'first'")
        size = len(self.vocabulary.tokens)
        self._scores = keys.array("scores", float, int, length=size) or (0.0,) * size
        self._bytes = byte_tokens(self.vocabulary)

    def prefixed(self, text: str, *, first: bool) -> str:
        skipped = text.startswith((" ", SPACE)) or (self._prepend_scheme == "first" and not first)
        return " " + text if self.adds_prefix_space and not (self._prepend_scheme and skipped) else text

    def build(self, texts: Sequence[str] | None = None) -> Encode:
        normal = self.index.ids
        if texts is not None:
            normal = self.index.within(map(self.spell, texts))
        unknown = self.vocabulary.ids.get("unknown", 0)
        fallback = [self._bytes.get(byte, unknown) for byte in range(256)]
        fallback[0] = normal.get("\0", fallback[0])
        return _load_processor(normal, self._scores, unknown, fallback=fallback)


class Unigram(Scheme):
    """Normalizes a text, then cuts it into the tokens whose scores have the highest sum."""

    is_literal = False
    # The library is quick and small here, and breaks ties by the rounding of all the scores so far.
    window = 1 << 18

    def __init__(self, keys: Keys) -> None:
        self.vocabulary = Vocabulary(keys, {"padding": 0, "eos": 1, "unknown": 2}, default_add_eos=True)
        if "unknown" not in self.vocabulary.ids:
            raise damaged("unknown_token_id", "is missing")
        byte_tokens(self.vocabulary)  # never made, but they must decode
        self._scores = keys.array("scores", float, int, length=len(self.vocabulary.tokens))
        if not self._scores or not math.isfinite(sum(self._scores)):
            raise damaged("scores", "is missing or not finite")
        self.adds_prefix_space = keys.scalar("add_space_prefix", False)
        self._squeeze_spaces = keys.scalar("remove_extra_whitespaces", False)
        self._charsmap = bytes(value & 0xFF for value in keys.array("precompiled_charsmap", int))  # or int8
        if self._charsmap and not is_sound_charsmap(self._charsmap):
            raise damaged("precompiled_charsmap", "is cut short or points outside itself")

    def build(self, texts: Sequence[str] | None = None) -> Encode:
        return _load_processor(
            self.vocabulary.spellings(NORMAL),
            self._scores,
            self.vocabulary.ids["unknown"],
            charsmap=self._charsmap,
            add_prefix=self.adds_prefix_space,
            squeeze_spaces=self._squeeze_spaces,
        )


def is_sound_charsmap(charsmap: bytes) -> bool:
    """Whether every look-up stays inside the map. Some versions of sentencepiece crash if one does not.

    The map is a byte count, a double-array trie of that size, and replacements that each end in NUL.
    """
    size = int.from_bytes(charsmap[:4], "little")
    if not size or size % 1024 or 4 + size >= len(charsmap) or charsmap[-1]:
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    # A unit with bit 31 is a replacement's offset. Any other is a node: the byte that leads to it, bit 8
    # if a key ends there, and from bit 10 what to XOR its index with to reach the block of its children.
    is_node = units >> 31 == 0
    children = (np.arange(len(units)) ^ units >> 10 << (units >> 9 & 1) * 8)[is_node]
    if not is_node[0] or children.max() >= len(units):
        return False
    offsets = units[children[units[is_node] >> 8 & 1 == 1]] & 0x7FFFFFFF
    return bool((offsets < len(charsmap) - 4 - size).all())


def byte_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The id of each byte that has a token."""
    spelled = vocabulary.spellings(BYTE)
    if strange := [text for text in spelled if not re.fullmatch("<0x[0-9A-Fa-f]{2}>", text)]:
        raise damaged("tokens", f"holds the byte token {strange[0]!r}, which is not like '<0x0A>'")
    return {int(text[3:5], 16): token for text, token in spelled.items()}


def _load_processor(
    normal: Mapping[str, int],
    scores: Sequence[float],
    unknown: int,
    *,
    fallback: Iterable[int] | None = None,
    charsmap: bytes = b"",
    add_prefix: bool = False,
    squeeze_spaces: bool = False,
) -> Encode:
    """A Unigram model, or with `fallback`, the ids of the 256 bytes, one that merges by score."""
    from sentencepiece import SentencePieceProcessor

    # The library refuses much that real files hold: repeated, empty and NUL pieces, several unknown
    # tokens or none, an incomplete set of bytes. So it gets a tidy list, and `ids` leads back to ours.
    fields, ids = [_piece(b"<unk>", 0, UNKNOWN)], [unknown]
    if fallback is not None:
        fields += [_piece(text.encode(), 0, BYTE) for text in BYTE_SPELLINGS]
        ids += fallback
    for text, token in normal.items():
        if text not in _RESERVED and "\0" not in text:
            try:
                fields.append(_piece(text.encode(), scores[token], NORMAL))
            except UnicodeEncodeError:  # not UTF-8, so no text contains it
                continue
            ids.append(token)
    fields.append(_field(2, _UNIGRAM if fallback is None else _BPE))
    # NormalizerSpec: precompiled_charsmap (2), add_dummy_prefix (3), remove_extra_whitespaces (4).
    fields.append(_field(3, _field(2, charsmap) + bytes((0x18, add_prefix, 0x20, squeeze_spaces))))
    try:
        processor = SentencePieceProcessor(model_proto=b"".join(fields))
    except (RuntimeError, ValueError) as error:
        raise damaged("tokens", f"is refused by sentencepiece ({error})") from error
    return lambda text: [ids[piece] for piece in processor.encode(text)]


def _varint(number: int) -> bytes:
    return bytes((number,)) if number < 0x80 else bytes((number & 0x7F | 0x80,)) + _varint(number >> 7)


def _field(number: int, body: bytes) -> bytes:
    return bytes((number << 3 | 2,)) + _varint(len(body)) + body


def _piece(text: bytes, score: float, kind: int) -> bytes:
    """Field 1, a SentencePiece: piece (1), score (2), type (3). GGUF numbers the types alike."""
    body = b"\x0a" + _varint(len(text)) + text + _SCORE_AND_TYPE.pack(0x15, score, 0x18, kind)
    return b"\x0a" + _varint(len(body)) + body

"""SentencePiece's way of spelling tokens, and the models that its library loads.

The library takes only a serialized ModelProto. Writing its few fields here spares importing protobuf.
"""

import re
import struct
from collections.abc import Iterable, Mapping, Sequence

from llamacore.text.tokenizers.scheme import Encode
from llamacore.text.tokenizers.vocabulary import BYTE, NORMAL, UNKNOWN, Vocabulary, damaged

BYTE_SPELLINGS = tuple(f"<0x{byte:02X}>" for byte in range(256))

_RESERVED = frozenset({"", "<unk>", *BYTE_SPELLINGS})
_SCORE_AND_TYPE = struct.Struct("<BfBB")
# TrainerSpec: model_type (3) = UNIGRAM; or BPE, with byte_fallback (35) = true.
_UNIGRAM = b"\x18\x01"
_BPE = b"\x18\x02" + b"\x98\x02\x01"


def byte_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The id of each byte that has a token."""
    spelled = vocabulary.spellings(BYTE)
    if strange := [text for text in spelled if not re.fullmatch("<0x[0-9A-Fa-f]{2}>", text)]:
        raise damaged("tokens", f"holds the byte token {strange[0]!r}, which is not like '<0x0A>'")
    return {int(text[3:5], 16): token for text, token in spelled.items()}


def load_processor(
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

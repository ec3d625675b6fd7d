"""Small vocabularies made on the spot, and the way to the outside ones."""

from functools import cache
from pathlib import Path

import gguf
import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from llamacore.conversion.folder import read_json
from llamacore.conversion.tokenizer_keys import add_tokenizer
from llamacore.formats import writer
from llamacore.text.tokenizer import Tokenizer

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
BYTE_CHARACTERS = bytes_to_unicode()


def outside(name):
    if not (DATA / name).exists():
        pytest.skip(f"the outside test data {DATA / name} is absent")
    return DATA / name


@cache
def real(name):
    return Tokenizer.load(outside(f"vocab/ggml-vocab-{name}.gguf"))


def prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def byte_spelling(data):
    return "".join(BYTE_CHARACTERS[byte] for byte in data)


def bpe(merges=(), *, control=(), user=(), normal=(), **keys):
    """Ids 0 to 255 are the bytes. Then come the merges' results, `normal`, `control` and `user`."""
    joined = dict.fromkeys(merge.replace(" ", "") for merge in merges)
    plain = (*byte_spelling(range(256)), *joined, *normal)
    types = [TokenType.NORMAL] * len(plain)
    types += [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] * len(user)
    defaults = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": (*plain, *control, *user),
        "token_type": tuple(map(int, types)),
        "merges": tuple(merges),
    }
    return prefixed(**defaults | keys)


def spm(scores=None, *, control=(), user=(), **keys):
    """Ids 0 to 2 are unknown, BOS and EOS. Then come the bytes, the scored pieces, `control` and `user`."""
    scores = {"▁": -1.0} | (scores or {})
    tokens = ("<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores, *control, *user)
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256
    types += [TokenType.NORMAL] * len(scores)
    types += [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] * len(user)
    defaults = {
        "model": "llama",
        "tokens": tokens,
        "token_type": tuple(map(int, types)),
        "scores": (0.0,) * 259 + tuple(scores.values()) + (0.0,) * (len(control) + len(user)),
    }
    return prefixed(**defaults | keys)


def wordpiece(*pieces, **keys):
    """Ids 0 to 2 are unknown, CLS and SEP. Then come the pieces, in GGUF's spelling."""
    defaults = {
        "model": "bert",
        "tokens": ("[UNK]", "[CLS]", "[SEP]", *pieces),
        "token_type": (3, 3, 3) + (1,) * len(pieces),
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "seperator_token_id": 2,
    }
    return prefixed(**defaults | keys)


def unigram(scores, **keys):
    """Ids 0 to 2 are padding, EOS and unknown. Then come the scored pieces."""
    defaults = {
        "model": "t5",
        "tokens": ("<pad>", "</s>", "<unk>", *scores),
        "token_type": (3, 3, 2) + (1,) * len(scores),
        "scores": (0.0, 0.0, 0.0, *scores.values()),
    }
    return prefixed(**defaults | keys)


def gemma4(merges=(), *, normal=(), **keys):
    """Ids 0 and 1 are EOS and BOS. Then come the bytes, `normal`, and the merges' parts and results."""
    plain = dict.fromkeys([*normal, *" ".join(merges).split(" "), *(m.replace(" ", "") for m in merges)])
    defaults = {
        "model": "gemma4",
        "tokens": ("<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *plain),
        "token_type": (3, 3) + (6,) * 256 + (1,) * len(plain),
        "merges": tuple(merges),
        "bos_token_id": 1,
    }
    return prefixed(**defaults | keys)


def convert_vocabulary(folder, out, name="model"):
    """Write a checkpoint's tokenizer as the converter does, without the weights."""
    header = gguf.GGUFWriter(None, "llama")
    header.add_name(name)
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    add_tokenizer(header, folder, config["vocab_size"], config, generation)
    writer.write_gguf(out, header.kv_data[0], [])
    return out


def word_revealing_bpe(texts, pre):
    """Every run of the texts' bytes can merge, so each word that the pre-tokenizer cuts becomes one token."""
    merges = {}
    for text in texts:
        spelled = byte_spelling(text.encode())
        for start in range(len(spelled)):
            for end in range(start + 2, len(spelled) + 1):
                merges |= {f"{spelled[start:cut]} {spelled[cut:end]}": None for cut in range(start + 1, end)}
    return bpe(tuple(merges), pre=pre, control=("<eos>",), add_bos_token=False)


def spell(metadata, ids):
    return [metadata["tokenizer.ggml.tokens"][token] for token in ids]


def write_gguf(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if isinstance(value, tuple):
            writer.add_array(key, value)
        else:
            {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path

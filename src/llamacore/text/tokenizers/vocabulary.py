"""A file's `tokenizer.ggml.*` keys, checked, and what they say about single tokens."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, TypeVar

from llamacore.errors import ModelFileError

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_PREFIX = "tokenizer.ggml."
_NO_TOKEN = (-1, 2**32 - 1)  # how converters spell "this model has none"

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Many files name only one of their end tokens, or mark them as ordinary text.
END_SPELLINGS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>",
    "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<turn|>",
    "<|tool_response>", "<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
})  # fmt: skip
# Other vocabularies have these as ordinary text, as Qwen and Gemma have the HTML tag.
_AMBIGUOUS_SPELLINGS = frozenset({"</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"})
_HARMONY_SPELLINGS = frozenset({"<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"})


def damaged(key: str, fault: str) -> ModelFileError:
    """The error for a vocabulary key that cannot be right."""
    return ModelFileError(
        f"the vocabulary is damaged: {_PREFIX}{key} {fault}. Download or convert the model again."
    )


class Keys:
    """Typed access to the keys, named without their prefix."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata

    def scalar(self, key: str, default: T) -> T:
        """The value, which must be of the default's type."""
        value = self.metadata.get(_PREFIX + key, default)
        if not isinstance(value, type(default)):
            raise damaged(key, f"is of type {type(value).__name__}, not {type(default).__name__}")
        return value

    def array(self, key: str, *types: type, length: int | None = None) -> tuple[Any, ...]:
        """The array, or an empty one if the key is absent."""
        if _PREFIX + key not in self.metadata:
            return ()
        values = self.metadata[_PREFIX + key]
        if not isinstance(values, tuple | list) or not set(map(type, values)) <= set(types):
            raise damaged(key, f"is not an array of {types[0].__name__}")
        if length is not None and len(values) != length:
            raise damaged(key, f"has {len(values)} entries for {length} tokens")
        return tuple(values)


class Vocabulary:
    """The tokens, their types, and the ids that have a role.

    The defaults are what the kind of tokenizer assumes where the file is silent.
    """

    def __init__(
        self,
        keys: Keys,
        default_ids: Mapping[str, int],
        *,
        default_add_bos: bool = False,
        default_add_eos: bool = False,
    ) -> None:
        self.tokens: tuple[str, ...] = keys.array("tokens", str)
        size = len(self.tokens)
        if not size:
            raise damaged("tokens", "is missing or empty")
        types = keys.array("token_type", int, length=size) or (NORMAL,) * size
        if strange := set(types).difference(range(NORMAL, BYTE + 1)):
            raise damaged("token_type", f"holds the unknown type {min(strange)}")
        self.types = bytearray(types)

        self.ids: dict[str, int] = {}
        for role in ("bos", "unknown", "padding", "seperator", *_END_ROLES):  # as GGUF spells it
            default = default_ids.get(role, -1)
            token = keys.scalar(f"{role}_token_id", default if default < size else -1)
            if token not in _NO_TOKEN:
                self.ids[role] = self._in_range(f"{role}_token_id", token)
        if "seperator" in self.ids:
            self.ids.setdefault("eos", self.ids["seperator"])
        self.add_bos = self._adds(keys, "bos", "bos", default_add_bos)
        self.add_eos = self._adds(keys, "eos", "eos", default_add_eos)
        # RoBERTa's kind doubles its EOS inside a pair, and its older files have no key to say so.
        doubles = self.add_eos and self.ids["eos"] == self.ids.get("seperator")
        self.add_sep = self._adds(keys, "sep", "seperator", doubles)
        self.suppressed = self._id_set(keys, "suppress_tokens")
        # The special tokens that swallow the whitespace before them, and after them.
        self.strip_left = self._id_set(keys, "lstrip_tokens")
        self.strip_right = self._id_set(keys, "rstrip_tokens")
        self.end_tokens, self.shown_controls = self._classify_by_spelling()

    @property
    def opening(self) -> list[int]:
        """The ids put before a text."""
        return [self.ids["bos"]] if self.add_bos else []

    @property
    def closing(self) -> list[int]:
        """The ids put after a text."""
        return [self.ids["eos"]] if self.add_eos else []

    def spellings(self, *types: int) -> dict[str, int]:
        """The tokens of these types. Where two are spelled alike, the later one wins."""
        chosen = self.types.translate(bytes(kind in types for kind in range(256)))
        return {self.tokens[token]: token for token in compress(range(len(chosen)), chosen)}

    def _in_range(self, key: str, token: int) -> int:
        if not 0 <= token < len(self.tokens):
            raise damaged(key, f"names token {token}, but there are {len(self.tokens)} tokens")
        return token

    def _id_set(self, keys: Keys, key: str) -> frozenset[int]:
        return frozenset(self._in_range(key, token) for token in keys.array(key, int))

    def _adds(self, keys: Keys, flag: str, role: str, default: bool) -> bool:
        adds = keys.scalar(f"add_{flag}_token", default and role in self.ids)
        if adds and role not in self.ids:
            raise damaged(f"add_{flag}_token", f"is set, but there is no {role}_token_id")
        return adds

    def _classify_by_spelling(self) -> tuple[frozenset[int], dict[str, int]]:
        """Correct the types of well-known tokens. Returns the end tokens and the controls left visible."""
        known = END_SPELLINGS | _HARMONY_SPELLINGS
        found = {text: token for token, text in enumerate(self.tokens) if text in known}
        ends = {self.ids[role] for role in _END_ROLES if role in self.ids}
        for text in found.keys() & END_SPELLINGS:
            token = found[text]
            if token in ends or self.types[token] == CONTROL or text not in _AMBIGUOUS_SPELLINGS:
                self.types[token] = CONTROL
                ends.add(token)

        # gpt-oss frames several messages within one reply, so whoever reads the reply needs the frames.
        harmony = "<|return|>" in found and "<|call|>" in found
        shown = {text: found[text] for text in found.keys() & _HARMONY_SPELLINGS} if harmony else {}
        for token in shown.values():
            self.types[token] = USER_DEFINED
            ends.discard(token)
        if "<|tool_response>" in found and "</s>" in found:  # in Gemma 4 it is the HTML tag
            self.types[found["</s>"]] = NORMAL
            ends.discard(found["</s>"])
        return frozenset(ends), shown

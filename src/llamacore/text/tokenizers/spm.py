"""SentencePiece vocabularies (`llama`), encoded by the sentencepiece library."""

from collections.abc import Sequence

from llamacore.text.tokenizers.pieces import byte_tokens, load_processor
from llamacore.text.tokenizers.scheme import SPACE, Encode, Scheme
from llamacore.text.tokenizers.vocabulary import Keys, Vocabulary, damaged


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
        return load_processor(normal, self._scores, unknown, fallback=fallback)

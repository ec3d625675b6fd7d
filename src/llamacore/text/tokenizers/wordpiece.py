"""WordPiece vocabularies (`bert`), encoded by the tokenizers library."""

from collections.abc import Sequence

from llamacore.text.tokenizers.scheme import SPACE, Encode, Scheme, is_unicode, load_pipeline
from llamacore.text.tokenizers.vocabulary import NORMAL, USER_DEFINED, Keys, Vocabulary, damaged

LONGEST_WORD = 100  # in characters; BERT takes a longer one as unknown
_UNKNOWN = "[UNK]"  # no word is spelled so, since brackets are words of their own


class WordPiece(Scheme):
    """Cuts text at spaces and punctuation, then takes each word's longest tokens from the left."""

    adds_prefix_space = True
    is_literal = False

    def __init__(self, keys: Keys) -> None:
        # Every text is CLS ... SEP, whatever the file's flags say. Older files name no BOS, but a CLS.
        defaults = {"bos": keys.scalar("cls_token_id", 101), "unknown": 100, "seperator": 102}
        self.vocabulary = vocabulary = Vocabulary(keys, defaults)
        if missing := sorted(defaults.keys() - vocabulary.ids.keys()):
            raise damaged(f"{missing[0]}_token_id", "is missing")
        vocabulary.ids["eos"] = vocabulary.ids["seperator"]
        vocabulary.add_bos, vocabulary.add_eos, vocabulary.add_sep = True, True, False
        # llama.cpp's converter marks an added word like any other, so its spelling is in no text.
        for text, token in vocabulary.spellings(USER_DEFINED).items():
            if text.startswith(SPACE):
                vocabulary.types[token] = NORMAL
        self._lowercase = keys.scalar("normalizer.lowercase", True)
        self._strip_accents = keys.scalar("normalizer.strip_accents", self._lowercase)

    def build(self, texts: Sequence[str] | None = None) -> Encode:
        # GGUF marks the tokens that begin a word, and the library marks the others.
        ids = {
            text[1:] if text[0] == SPACE and text != SPACE else "##" + text: token
            for text, token in self.vocabulary.spellings(NORMAL).items()
            if text and not text.startswith(SPACE + "##") and is_unicode(text)
        }
        return load_pipeline(
            normalizer={
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "strip_accents": self._strip_accents,
                "lowercase": self._lowercase,
            },
            pre_tokenizer={"type": "BertPreTokenizer"},
            model={
                "type": "WordPiece",
                "unk_token": _UNKNOWN,
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": LONGEST_WORD,
                "vocab": ids | {_UNKNOWN: self.vocabulary.ids["unknown"]},
            },
        )

    def unescape(self, spelling: str, kind: int) -> bytes:
        if spelling.startswith(SPACE) and spelling != SPACE:
            spelling = " " + spelling[1:]
        return spelling.encode(errors="surrogateescape")

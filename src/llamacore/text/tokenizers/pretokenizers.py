"""The patterns that cut text into words before BPE, by their name in `tokenizer.ggml.pre`.

They keep to the syntax that both regex engines of the tokenizers library share.
"""

from typing import NamedTuple

from llamacore.errors import UnsupportedModelError


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each in turn cuts every piece; the gaps between matches stay as pieces
    whole_words: bool = False  # a word that is a token skips the merges
    add_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # to NFC, unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The closing `\s+` matches only what would be a gap anyway. Without it, tokenizers 1.0 falls back on a
# backtracking engine that gives up on long runs of spaces.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# DeepSeek lists its cased letters one by one, and leaves these blocks out.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001df1e]]"
)
_DEEPSEEK_SYMBOLS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_ASCII_SYMBOL = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
_LAST_SPACES = r"(?<!\s)\s+\z"  # without the look-behind, a long run inside the text takes quadratic time


def _either(*alternatives: str) -> tuple[str]:
    return ("|".join(alternatives),)


_GPT4 = _either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN2 = _either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES)
_GPT4O = _either(
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
    r"\p{N}{1,3}",
    _SYMBOLS + r"[\r\n/]*",
    _SPACES,
)

# Each entry lists a pre-tokenizer's name, then its aliases.
_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 mpt phi-2 olmo roberta-bpe a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es "
    "jina-v1-en jina-v2-code jina-v2-de jina-v2-es mellum trillion": PreTokenizer((_GPT2,)),
    "modern-bert": PreTokenizer((_GPT2,), composes=True),
    "starcoder smollm refact command-r codeshell exaone mellum2 minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0": PreTokenizer(
        _GPT4, whole_words=True, add_bos=True
    ),
    "glm4 glm5": PreTokenizer(_GPT4, whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_GPT4),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_QWEN2, composes=True),
    "stablelm2 domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open": PreTokenizer(_QWEN2),
    "qwen35": PreTokenizer(
        _either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),
        composes=True,
    ),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer(
        _either(
            f"{_LEAD}{_UPPER}*{_LOWER}+",
            f"{_LEAD}{_UPPER}+{_LOWER}*",
            r"\p{N}",
            _SYMBOLS + r"[\r\n/]*",
            _SPACES,
        ),
        whole_words=True,
        add_bos=True,
    ),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(_GPT4O),
    "granite-embed-multi-97m": PreTokenizer(_GPT4O, whole_words=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTERS}+", rf"\s?{_DEEPSEEK_SYMBOLS}+", _LAST_SPACES, _CJK, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            *_either(
                _ASCII_SYMBOL + "[A-Za-z]+",
                r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                r" ?[\p{P}\p{S}]+[\r\n]*",
                _SPACES,
            ),
        )
    ),
    "bloom gpt3-finnish poro-chat": PreTokenizer((r" ?[^(\s|[.,!?…。，、।۔،])]+",)),
}
PRE_TOKENIZERS = {name: entry for names, entry in _FAMILIES.items() for name in names.split()}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    """Look a name up. There is no fallback, since other cuts give other ids and a subtly worse model."""
    if name not in PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported. "
            f"Use a model with one of these: {', '.join(sorted(PRE_TOKENIZERS))}."
        )
    return PRE_TOKENIZERS[name]

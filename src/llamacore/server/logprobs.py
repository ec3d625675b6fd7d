"""Log-probabilities in each route's shape. A class takes one reply's tokens in order, in any portions."""

import codecs
from itertools import starmap

from llamacore import Token, Tokenizer
from llamacore.server.body import Json

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatLogprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._first = tokenizer, True

    def __call__(self, tokens: list[Token]) -> Json:
        content = []
        for token in tokens:
            best = [self._entry(*pair) for pair in (token.alternatives or {}).items()]
            content.append(self._entry(token.id, token.logprob) | {"top_logprobs": best})
            self._first = False
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return _entry(piece(self._tokenizer, token, first=self._first), logprob)


class TextLogprobs:
    """Offsets count characters, and start at `offset`."""

    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.piece(token.id)))
        return self._entries(tokens, offsets)

    def of_prompt(self, tokens: list[Token], text: str) -> Json:
        """The prompt's `text` need not have its control tokens, nor the space that opens a first word."""
        decoder, offsets, at = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
        for token in tokens:
            offsets.append(at)
            spelled = decoder.decode(piece(self._tokenizer, token.id))
            if not text.startswith(spelled, at):
                spelled = spelled.removeprefix(" ") if piece(self._tokenizer, token.id, special=False) else ""
            at = min(at + len(spelled), len(text))
        entries = self._entries(tokens, offsets)
        for name in ("token_logprobs", "top_logprobs"):  # nothing predicts the first token
            entries[name][:1] = [None] * bool(tokens)
        return entries

    def _entries(self, tokens: list[Token], offsets: list[int]) -> Json:
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [self._best(token) for token in tokens],
            "text_offset": offsets,
        }

    def _best(self, token: Token) -> dict[str, float]:
        logprobs = {**(token.alternatives or {}), token.id: token.logprob}
        return {self._spell(each): _finite(logprob) for each, logprob in logprobs.items()}

    def _spell(self, token: int) -> str:
        return spelling(piece(self._tokenizer, token))


def native_logprobs(tokenizer: Tokenizer, tokens: list[Token]) -> list[Json]:
    """llama-server's `completion_probabilities`."""

    def entry(token: int, logprob: float | None) -> Json:
        return {"id": token, **_entry(piece(tokenizer, token), logprob)}

    return [
        entry(token.id, token.logprob)
        | {"top_logprobs": list(starmap(entry, (token.alternatives or {}).items()))}
        for token in tokens
    ]


def piece(tokenizer: Tokenizer, token: int, *, first: bool = False, special: bool = True) -> bytes:
    """A model may have more logits than its vocabulary has tokens."""
    return tokenizer.piece(token, special=special, first=first) if token < len(tokenizer) else b""


def spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _entry(data: bytes, logprob: float | None) -> Json:
    return {"token": spelling(data), "logprob": _finite(logprob), "bytes": list(data)}


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST else _LEAST

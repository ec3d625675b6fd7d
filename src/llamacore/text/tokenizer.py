"""Text and chat messages to token ids and back, with a GGUF file's own vocabulary."""

import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice
from types import MappingProxyType
from typing import Any

from llamacore.arguments import integer, listed, user_path
from llamacore.errors import ContextOverflowError, UnsupportedModelError
from llamacore.images.rows import ImageRow, Layout, Tile
from llamacore.text.templates.chat_template import ChatTemplate
from llamacore.text.templates.messages import Message, normalize_messages
from llamacore.text.templates.probes import IMAGE_MARK
from llamacore.text.tokenizers.bpe import ByteLevelBpe, CharacterBpe
from llamacore.text.tokenizers.encoder import Encoder
from llamacore.text.tokenizers.scheme import Scheme
from llamacore.text.tokenizers.specials import Specials
from llamacore.text.tokenizers.spm import SentencePiece, Unigram
from llamacore.text.tokenizers.vocabulary import BYTE, NORMAL, UNUSED, USER_DEFINED, Keys
from llamacore.text.tokenizers.wordpiece import WordPiece
from llamacore.text.tools import Tools, definitions

_SCHEMES: dict[str, Callable[[Keys], Scheme]] = {
    "llama": SentencePiece,
    "gpt2": ByteLevelBpe,
    "gemma4": CharacterBpe,
    "bert": WordPiece,
    "t5": Unigram,
}
_TEMPLATE_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_LONGEST_QUERY = 1 << 16  # in tokens past the limit; a pair's texts are compared in length only so far


class Tokenizer:
    """A model's vocabulary and chat template. Safe to share between threads, and picklable.

    `metadata` holds the GGUF keys. `chat_template` replaces the file's template: it is Jinja source,
    the name of one of the file's variants, or "chatml".
    """

    def __init__(self, metadata: Mapping[str, Any], *, chat_template: str | None = None) -> None:
        if not isinstance(metadata, Mapping):
            raise TypeError(
                "metadata must be a mapping of GGUF keys; to open a file, use Tokenizer.load(path)"
            )
        keys = Keys(metadata)
        kind = keys.scalar("model", "none")
        if kind not in _SCHEMES:
            fault = "the file has no vocabulary" if kind == "none" else "its tokenizer is not supported"
            raise UnsupportedModelError(
                f"tokenizer.ggml.model is {kind!r}: {fault}. "
                f"Use a model with one of these: {', '.join(_SCHEMES)}."
            )
        if isinstance(chat_template, str):  # a file's byte order mark would open every prompt
            chat_template = chat_template.removeprefix("\ufeff")
        self._metadata, self._override = dict(metadata), chat_template
        self._scheme = _SCHEMES[kind](keys)
        self._vocabulary = self._scheme.vocabulary
        self._specials = Specials(self._vocabulary, str(metadata.get("general.name", "")))
        tokens, ids = self._vocabulary.tokens, self._vocabulary.ids
        spellings = {
            name: tokens[ids[role]] if role in ids else "" for name, role in _TEMPLATE_TOKENS.items()
        }
        self._template = ChatTemplate(metadata, chat_template, spellings, self._specials.ids)
        self._scheme.composes = keys.scalar("normalizer.nfc", self._scheme.composes)
        self._encoder = Encoder(self._scheme, self._specials)

    @classmethod
    def load(cls, gguf_path: str | os.PathLike[str], *, chat_template: str | None = None) -> "Tokenizer":
        """Open the tokenizer of a GGUF model, or of a file that has only a vocabulary."""
        from llamacore import _core

        return cls(_core.Gguf(os.fsencode(user_path(gguf_path))).metadata, chat_template=chat_template)

    @property
    def bos(self) -> int | None:
        """The id that begins a text, if the vocabulary has one."""
        return self._vocabulary.ids.get("bos")

    @property
    def eos(self) -> int | None:
        """The id that ends a text, if the vocabulary has one."""
        return self._vocabulary.ids.get("eos")

    @property
    def sep(self) -> int | None:
        """The id that parts the two texts of a pair, if the vocabulary has one."""
        return self._vocabulary.ids.get("seperator")

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every id that ends generation."""
        return self._vocabulary.end_tokens

    @property
    def suppressed_tokens(self) -> frozenset[int]:
        """The ids that must never be sampled."""
        return self._vocabulary.suppressed

    @property
    def special_tokens(self) -> Mapping[str, int]:
        """The ids of the control and user-defined tokens, by their spelling."""
        return MappingProxyType(self._specials.ids)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def __repr__(self) -> str:
        return f"<Tokenizer {type(self._scheme).__name__}, {len(self)} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), chat_template=self._override), (self._metadata,)

    def prepare(self) -> None:
        """Build the whole encoder and compile the chat template now, instead of when they are needed."""
        self._encoder.build()
        with suppress(ValueError):  # a broken template is an error only to those who chat
            self._template.prepare()

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of a text.

        `add_special` adds the BOS and EOS that the vocabulary asks for, but never a second BOS.
        `parse_special` reads spellings such as `<|im_end|>` as control tokens.
        With a `limit`, ContextOverflowError is raised as soon as there must be more ids than that.
        """
        self._refuse_early(_checked(text), limit)
        opening, closing = (self._vocabulary.opening, self._vocabulary.closing) if add_special else ([], [])
        return self._encode_framed(opening, text, closing, parse_special, limit)

    def encode_documents(self, texts: Iterable[str], *, limit: int | None = None) -> list[list[int]]:
        """The ids of each text, with its BOS and EOS. The spellings of control tokens stay text.

        A text loses its end as far as needed to fit in `limit` ids, and keeps the BOS and EOS.
        """
        texts = list(map(_checked, listed("texts", texts)))
        opening, closing = self._vocabulary.opening, self._vocabulary.closing
        room = _room(limit, len(opening + closing))
        return [
            [*opening, *islice(ids, room), *closing] for ids in self._encoder.encode(texts, controls=False)
        ]

    def encode_pair(
        self, first: str, second: str, *, limit: int | None = None, template: str | None = None
    ) -> tuple[list[int], int]:
        """The ids of a query and a document as one input, and the index at which the document starts.

        They are BOS, `first`, EOS, SEP, `second`, EOS, with only the special tokens that the vocabulary
        adds. The spellings of control tokens stay text. To fit in `limit` ids, the longer text loses its
        end first, as in transformers.

        A reranker's `template`, with `{query}` and `{document}` in it, makes a prompt of one segment instead.
        """
        first, second = _checked(first), _checked(second)
        if template is not None:
            ids = self._encode_form(template, first, second, limit)
            return ids, len(ids)
        vocabulary = self._vocabulary
        between = vocabulary.closing + ([vocabulary.ids["seperator"]] if vocabulary.add_sep else [])
        room = _room(limit, len(vocabulary.opening + between + vocabulary.closing))
        first_ids, second_ids = self._encoder.encode((first, second), controls=False)
        query = list(islice(first_ids, None if room is None else room + _LONGEST_QUERY))
        document = list(islice(second_ids, None if room is None else max(room, len(query))))
        if room is not None and len(query) + len(document) > room:
            shorter, longer = sorted((query, document), key=len)
            del shorter[room // 2 :]
            del longer[room - len(shorter) :]
        head = vocabulary.opening + query + between
        return head + document + vocabulary.closing, len(head)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of some ids, with control tokens if `special`. Bytes that are not UTF-8 become U+FFFD."""
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(f"ids must be a sequence of integers, not {type(ids).__name__}")
        data = bytearray()
        tokens = iter(ids)
        for token in tokens:
            if self.piece(token, special=special):
                data += self.piece(token, special=special, first=True)
                break
        for token in tokens:
            data += self.piece(token, special=special)
        return data.decode(errors="replace")

    def piece(self, id: int, *, special: bool = False, first: bool = False) -> bytes:
        """One token's bytes, which may be part of a character. A control token has none unless `special`.

        `first` says that the token opens a text, and drops the space that some vocabularies put there.
        """
        try:
            token = operator.index(id)
        except TypeError:
            raise TypeError(f"a token id must be an integer, not {type(id).__name__}") from None
        tokens = self._vocabulary.tokens
        if not 0 <= token < len(tokens):
            if isinstance(id, ImageRow):
                return b""
            raise ValueError(f"token id {token} is outside the vocabulary, 0 to {len(tokens) - 1}")
        kind = self._vocabulary.types[token]
        if kind in (NORMAL, BYTE):
            data = self._scheme.unescape(tokens[token], kind)
            return data.removeprefix(b" ") if first and self._scheme.adds_prefix_space else data
        if kind == USER_DEFINED or (special and kind != UNUSED):
            return tokens[token].encode(errors="surrogateescape")
        return b""

    def template_source(self, *, tools: bool = False) -> str:
        """The Jinja source of the chat template that is used with or without `tools`."""
        return self._template.chosen(tools=tools).source

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: "Tools | None" = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The prompt that the chat template makes of OpenAI-style messages and any further `variables`.

        It is what `Model.generate` sends for the same messages, `tools`, `thinking` and variables. An image
        shows as the template's placeholder.
        """
        variables, functions = _variables(variables, add_generation_prompt), definitions(tools)
        text = self._template.render(
            normalize_messages(messages), functions, variables, continues=continue_final_message
        )
        template = self._template.chosen(tools=bool(functions))
        return IMAGE_MARK.sub(lambda _: template.image_placeholder or "<image>", text)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: "Tools | None" = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        limit: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """The ids of `render`'s prompt, in which only the template itself can write control tokens.

        With a `limit`, ContextOverflowError is raised as soon as there must be more ids than that.
        """
        images: list[Any] = []
        turns, functions = normalize_messages(messages, images), definitions(tools)
        if not all(isinstance(image, Layout) for image in images):
            raise ValueError("an image has no token ids, so only a Model can take messages with images")
        if images and limit is not None and any(n > limit for n in accumulate(i.row_count() for i in images)):
            raise _overflow(limit)
        variables = _variables(variables, add_generation_prompt)
        render = partial(self._template.render, continues=continue_final_message)
        length = sum(len(message["content"] or "") for message in turns)
        if limit is not None and length > 8 * integer("limit", limit, 0, sys.maxsize):
            # Quoting is slow, and only the template knows which parts of the messages it leaves out.
            self._refuse_early(IMAGE_MARK.sub("", render(turns, functions, variables)), limit)
        quote = self._specials.quote
        quoted = {
            name: value if name.endswith("_token") else quote(value) for name, value in variables.items()
        }
        # Quote after normalizing: joining text parts or parsing arguments can complete a spelling.
        text = render(quote(turns), quote(functions), quoted)
        if images:
            return self._encode_with_images(text, images, limit)
        return self._encode_framed(self._vocabulary.opening, text, [], True, limit)

    def _encode_with_images(self, text: str, images: list[Layout], limit: int | None) -> list[int]:
        """The text around an image's tiles is encoded together with the prompt's, as in transformers."""
        parts = IMAGE_MARK.split(text)
        if missing := set(range(len(images))).difference(map(int, parts[1::2])):
            raise ValueError(
                f"the chat template leaves out image {min(missing)}, so the model would not see it"
            )
        texts, tiles = [""], list[Tile]()
        for index, part in enumerate(parts):
            for piece in images[int(part)].pieces() if index % 2 else [part]:
                if isinstance(piece, str):
                    texts[-1] += piece
                else:
                    texts.append("")
                    tiles.append(piece)
        ids = self._encode_framed(self._vocabulary.opening, texts[0], [], True, limit)
        for tile, after in zip(tiles, self._encoder.encode(texts[1:], controls=True), strict=True):
            ids += [*tile.rows(), *islice(after, None if limit is None else limit + 1)]
            if limit is not None and len(ids) > limit:
                raise _overflow(limit)
        return ids

    def _encode_form(self, form: str, query: str, document: str, limit: int | None) -> list[int]:
        """A reranker's prompt. To fit in `limit` ids, it loses what comes before its closing words."""
        texts = {"{query}": self._specials.quote(query), "{document}": self._specials.quote(document)}
        parts: list[str] = re.split("({query}|{document})", form)
        text = "".join(texts.get(part, part) for part in parts)
        whole, end = self._encoder.encode((text, parts[-1]), controls=True)
        ids, closing = list(islice(whole, None if limit is None else limit + 1)), list(end)
        return ids if limit is None or len(ids) <= limit else ids[: _room(limit, len(closing))] + closing

    def _refuse_early(self, text: str, limit: int | None) -> None:
        if limit is not None and self._encoder.exceeds(text, integer("limit", limit, 0, sys.maxsize)):
            raise _overflow(limit)

    def _encode_framed(
        self, opening: list[int], text: str, closing: list[int], controls: bool, limit: int | None
    ) -> list[int]:
        [encoded] = self._encoder.encode((text,), controls=controls)
        ids = list(islice(encoded, None if limit is None else limit + 1))
        if ids[:1] != opening:
            ids[:0] = opening
        ids += closing
        if limit is not None and len(ids) > limit:
            raise _overflow(limit)
        return ids


def _variables(given: dict[str, Any], add_generation_prompt: bool) -> dict[str, Any]:
    """`thinking` works as it does in `generate`, whichever name the template has for its switch."""
    switch = {"enable_thinking": given["thinking"]} if isinstance(given.get("thinking"), bool) else {}
    return switch | given | {"add_generation_prompt": add_generation_prompt}


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    return text


def _overflow(limit: int) -> ContextOverflowError:
    return ContextOverflowError(f"the text has more than {limit} tokens. Shorten it, or use a larger context")


def _room(limit: int | None, framing: int) -> int | None:
    """How many ids are left for text."""
    if limit is None:
        return None
    if operator.index(limit) < framing:
        raise ValueError(f"limit is {limit}, but the special tokens alone take {framing}")
    return limit - framing

"""A checkpoint's tokenizer as GGUF keys: tokens, special ids and chat templates."""

from collections import Counter
from pathlib import Path

import gguf
from gguf import GGUFValueType, TokenType

from llamacore.conversion.folder import PROCESSOR_TEMPLATE, Json, parsing, read_json
from llamacore.conversion.vocabulary import (
    CheckpointVocabulary,
    Token,
    read_settings,
    read_vocabulary,
    token_text,
)
from llamacore.errors import UnsupportedModelError
from llamacore.formats.text_file import read_text
from llamacore.text.tokenizers.scheme import SPACE
from llamacore.text.tokenizers.specials import PHI3_KEEPS_SPACES, PHI3_NAME
from llamacore.text.tokenizers.vocabulary import END_SPELLINGS

_ROLES = ("bos", "eos", "unk", "pad", "sep", "mask")
_KEY_NAMES = {"unk": "unknown", "pad": "padding", "sep": "seperator"}  # as GGUF spells them
_MASKS = ("<mask>", "[MASK]")
# Gemma 4 frames its reasoning and tool calls with these, so whoever reads a reply needs to see them.
_GEMMA4_SHOWN = frozenset({
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>",
    '<|"|>',
})  # fmt: skip


def add_tokenizer(header: gguf.GGUFWriter, folder: Path, size: int, config: Json, generation: Json) -> None:
    """Add the tokenizer of the model in `folder`, which has `size` embeddings."""
    vocabulary = read_vocabulary(folder)
    with parsing(f"The tokenizer in {folder}"):
        settings = read_settings(folder)
        roles = _roles(vocabulary, settings)
        added = _added_tokens(folder, vocabulary, settings)
        tokens = _tokens(vocabulary, added, roles, settings, size)
        _add_tokens(header, vocabulary, tokens, settings)
        _check_matching(added, roles, config)
        _add_stripping(header, tokens, added)

        ids = _special_ids(tokens, roles, config)
        _add_frame(header, vocabulary, tokens, ids, settings)
        stops = _token_ids(generation.get("eos_token_id", config.get("eos_token_id")), size)
        _add_special_ids(header, tokens, ids, stops)
        header.add_array(
            "tokenizer.ggml.suppress_tokens", _token_ids(generation.get("suppress_tokens"), size)
        )
        templates = read_templates(folder, settings)
        header.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def _roles(vocabulary: CheckpointVocabulary, settings: Json) -> dict[str, str]:
    """The spelling of each special token that the tokenizer names."""
    roles = {role: token_text(settings[f"{role}_token"]) for role in _ROLES if settings.get(f"{role}_token")}
    frame = vocabulary.frame
    if vocabulary.model == "bert":
        if frame is None or not len(frame.before) == len(frame.after) == 1:
            raise UnsupportedModelError(
                "tokenizer.json does not put one token before and one after a text, as GGUF's WordPiece does"
            )
        return roles | {"bos": frame.before[0], "eos": frame.after[0], "sep": frame.after[0]}
    if frame is None:
        return roles
    implied = {"bos": frame.before, "eos": frame.after, "sep": frame.between[1:]}
    # GGUF can close a text only with its EOS, and Qwen's embedding models name another.
    closing = {"eos": frame.after[0]} if frame.after and roles.get("eos") in END_SPELLINGS else {}
    return {role: texts[0] for role, texts in implied.items() if texts} | roles | closing


def _token_ids(value: int | list[int] | None, size: int) -> list[int]:
    """Configs hold one id or several, and -1 or a stale id for none."""
    values = value if isinstance(value, list) else [value]
    return [index for index in values if type(index) is int and 0 <= index < size]


def _added_tokens(folder: Path, vocabulary: CheckpointVocabulary, settings: Json) -> dict[int, Json]:
    """The three places that list added tokens, the most detailed last."""
    return (
        {index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()}
        | {token["id"]: token for token in vocabulary.added}
        | {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    )


def _tokens(
    vocabulary: CheckpointVocabulary, added: dict[int, Json], roles: dict[str, str], settings: Json, size: int
) -> list[Token]:
    """One token for each embedding. An added token without an embedding is dropped: no model can take it."""
    if strays := [index for index in vocabulary.tokens.keys() - added.keys() if not 0 <= index < size]:
        raise ValueError(f"it has the token id {max(strays)}, but the model has only {size} embeddings")
    tokens = [vocabulary.tokens.get(i) or Token(f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    for index, entry in added.items():
        if 0 <= index < size and tokens[index].kind not in (TokenType.UNKNOWN, TokenType.BYTE):
            control = entry.get("special", tokens[index].kind == TokenType.CONTROL)
            tokens[index] = Token(token_text(entry), TokenType.CONTROL if control else TokenType.USER_DEFINED)

    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    special = {*roles.values(), *map(token_text, extra.values() if isinstance(extra, dict) else extra)}
    # transformers lists all of SentencePiece's user-defined pieces there, Gemma's whitespace among them.
    special = {text for text in special if text.replace(SPACE, " ").strip()}
    word_mark = SPACE if vocabulary.model == "bert" else ""
    for token in tokens:
        text = token.text.removeprefix(word_mark)
        if text in special and token.kind in (TokenType.NORMAL, TokenType.USER_DEFINED):
            token.text, token.kind = text, TokenType.CONTROL
        if vocabulary.model == "gemma4" and token.text in _GEMMA4_SHOWN:
            token.kind = TokenType.USER_DEFINED
        # These are looked for in the text as it comes. Gemma has one for each run of spaces.
        if token.kind == TokenType.USER_DEFINED and vocabulary.model in ("llama", "gemma4", "t5"):
            token.text = token.text.replace(SPACE, " ")
    [(text, times)] = Counter(token.text for token in tokens).most_common(1)
    if times > 1:
        raise ValueError(f"the token {text!r} has {times} ids")
    return tokens


def _check_matching(added: dict[int, Json], roles: dict[str, str], config: Json) -> None:
    """Refuse an added token that other engines would find in other places than the original does."""
    never_in_text = {roles.get("unk"), roles.get("pad"), roles.get("mask"), *_MASKS}
    never_in_text -= {roles.get("bos"), roles.get("eos")}
    # The Phi models are taken all the same, since they come in no other form.
    refused = ("single_word",) if config.get("model_type") == "phi3" else ("lstrip", "rstrip", "single_word")
    for entry in added.values():
        for flag in refused:
            if entry.get(flag) and entry["content"] not in never_in_text:
                raise UnsupportedModelError(
                    f"The added token {entry['content']!r} has {flag} set, which GGUF cannot express"
                )


def _add_stripping(header: gguf.GGUFWriter, tokens: list[Token], added: dict[int, Json]) -> None:
    """Say which tokens swallow the whitespace beside them."""
    for flag in ("lstrip", "rstrip"):
        ids = _token_ids([index for index, entry in added.items() if entry.get(flag)], len(tokens))
        header.add_array(f"tokenizer.ggml.{flag}_tokens", ids)
    # Other engines know Phi-3's rule by the model's name, which a fine-tuned one may have lost.
    strip = {entry["content"] for entry in added.values() if entry.get("rstrip")}
    kinds = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    keep = {token.text for token in tokens if token.kind in kinds} - strip
    name = header.kv_data[0].get("general.name")
    if name and "</s>" in strip and keep == set(PHI3_KEEPS_SPACES) and not PHI3_NAME.search(name.value):
        name.value += " (Phi-3)"


def _add_tokens(
    header: gguf.GGUFWriter, vocabulary: CheckpointVocabulary, tokens: list[Token], settings: Json
) -> None:
    header.add_token_list([token.text.encode() for token in tokens])
    header.add_token_types([int(token.kind) for token in tokens])
    header.add_tokenizer_model(vocabulary.model)
    if vocabulary.pre:
        header.add_tokenizer_pre(vocabulary.pre)
    if vocabulary.model in ("gpt2", "gemma4"):
        header.add_token_merges([merge.encode() for merge in vocabulary.merges])
    if vocabulary.charsmap:
        kinds = GGUFValueType.ARRAY, GGUFValueType.UINT8
        header.add_key_value("tokenizer.ggml.precompiled_charsmap", vocabulary.charsmap, *kinds)
    flags = dict(vocabulary.flags)
    if vocabulary.model in ("llama", "t5"):
        header.add_token_scores([token.score for token in tokens])
        if settings.get("add_prefix_space") is not None:
            flags["add_space_prefix"] = bool(settings["add_prefix_space"])
    for key, value in flags.items():
        header.add_key_value(f"tokenizer.ggml.{key}", value, GGUFValueType.get_type(value))


def _special_ids(tokens: list[Token], roles: dict[str, str], config: Json) -> dict[str, int]:
    """The tokenizer's word counts first: chat models often change it and leave the config as it was."""
    by_text = {token.text: index for index, token in enumerate(tokens)}
    kinds = [token.kind for token in tokens]
    ids = {"unk": kinds.index(TokenType.UNKNOWN)} if TokenType.UNKNOWN in kinds else {}
    for role in _ROLES:
        if roles.get(role) in by_text:
            ids[role] = by_text[roles[role]]
        elif stated := _token_ids(config.get(f"{role}_token_id"), len(tokens)):
            ids[role] = stated[0]
    return ids


def _add_frame(
    header: gguf.GGUFWriter,
    vocabulary: CheckpointVocabulary,
    tokens: list[Token],
    ids: dict[str, int],
    settings: Json,
) -> None:
    """Say whether a text gets a BOS before it and an EOS after it, and whether a SEP parts a pair."""
    for side, role in enumerate(("bos", "eos")):
        if vocabulary.frame is None:
            usual = (role, vocabulary.model) in (("bos", "llama"), ("eos", "t5"))
            adds = role in ids and bool(settings.get(f"add_{role}_token", usual))
        else:
            texts = vocabulary.frame[side]
            adds = bool(texts)
            if adds and (role not in ids or texts != [tokens[ids[role]].text]):
                raise UnsupportedModelError(
                    f"tokenizer.json adds {texts} to every text, and GGUF can add only the {role}_token there"
                )
        # Gemma 4 needs its BOS, which its tokenizer may leave to the chat template.
        adds |= (role, vocabulary.model) == ("bos", "gemma4") and role in ids
        header.add_bool(f"tokenizer.ggml.add_{role}_token", adds)
    if "sep" in ids:
        frame = vocabulary.frame
        header.add_add_sep_token(
            frame is not None and frame.between == [*frame.after, tokens[ids["sep"]].text]
        )


def _add_special_ids(
    header: gguf.GGUFWriter, tokens: list[Token], ids: dict[str, int], stops: list[int]
) -> None:
    # Engines stop at the eos, eot and eom ids alike.
    stops = list(dict.fromkeys([ids["eos"], *stops] if "eos" in ids else stops))
    if len(stops) > 3:  # the well-known ones need no key
        stops[1:] = [index for index in stops[1:] if tokens[index].text not in END_SPELLINGS]
    if len(stops) > 3:
        raise UnsupportedModelError(
            f"The model ends its text at the ids {stops}, and GGUF holds three; "
            "shorten eos_token_id in generation_config.json"
        )
    for role, index in (ids | dict(zip(("eos", "eot", "eom"), stops, strict=False))).items():
        header.add_uint32(f"tokenizer.ggml.{_KEY_NAMES.get(role, role)}_token_id", index)


def read_templates(folder: Path, settings: Json) -> dict[str, str]:
    """The chat templates by name."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    stated = (read_json(folder / PROCESSOR_TEMPLATE) or settings).get("chat_template") or []
    saved = {name: text for name, path in files.items() if (text := read_text(path)).strip()}
    if saved:
        return saved
    if isinstance(stated, str):
        return {"default": stated}
    return {entry["name"]: str(entry["template"]) for entry in stated}

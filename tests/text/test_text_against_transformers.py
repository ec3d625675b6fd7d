"""Real templates and SmolLM2's ids, held equal to those of transformers."""

import json
from pathlib import Path

import pytest
from vocabularies import outside, prefixed, spm

from llamacore.text.tokenizer import Tokenizer

transformers = pytest.importorskip("transformers")

TEMPLATES = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "meta-llama-Llama-3.2-3B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
]
CITY = {"type": "string", "description": "A <city>, such as Zürich"}
WEATHER = {
    "name": "weather",
    "description": "Today's weather",
    "parameters": {"type": "object", "properties": {"city": CITY}, "required": ["city"]},
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich"}},
}
QUESTION = {"role": "user", "content": " What is 12 × 345? 🦙\n"}
CHATS = [
    [QUESTION],
    [{"role": "system", "content": "Be brief."}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n4140"}, QUESTION],
]
TOOL_CHAT = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "5 °C"},
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_alike(name):
    from jinja2 import TemplateError
    from tokenizers import Tokenizer as Engine
    from tokenizers.models import BPE

    source = outside(f"templates/{name}.jinja").read_text(encoding="utf-8")
    ours = Tokenizer(spm() | {"tokenizer.chat_template": source})
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Engine(BPE()), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    tools = [{"type": "function", "function": WEATHER}] if "tools" in source else None
    variants = [{}, {"add_generation_prompt": False}, {"enable_thinking": False}, {"enable_thinking": True}]
    # Where a template would drop calls or fail on them, they become text.
    for messages in [*CHATS, TOOL_CHAT] if "tool_calls" in source else CHATS:
        for variant in [*variants, {"tools": tools}]:
            options = {"add_generation_prompt": True} | variant
            try:
                before = theirs.apply_chat_template(messages, tokenize=False, **options)
            except TemplateError:  # the messages are fitted to it instead
                assert messages[0]["content"].strip() in ours.render(messages, **options)
            else:
                rendered = ours.render(messages, **options)
                # Some templates hold the date, and midnight may have passed.
                assert rendered in (before, theirs.apply_chat_template(messages, tokenize=False, **options))


@pytest.fixture(scope="module")
def smollm():
    """Our tokenizer and that of transformers, both from the checkpoint's own files."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="tokenizer*.json")
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be fetched: {error}")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = json.loads(Path(folder, "tokenizer.json").read_bytes())["model"]
    tokens = tuple(sorted(model["vocab"], key=model["vocab"].get))
    added = theirs.added_tokens_decoder
    metadata = prefixed(
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=tuple(3 if token in added else 1 for token in range(len(tokens))),
        merges=tuple(model["merges"]),
        bos_token_id=theirs.bos_token_id,
        eos_token_id=theirs.eos_token_id,
    )
    return Tokenizer(metadata | {"tokenizer.chat_template": theirs.chat_template}), theirs


def test_smollm_chats_have_the_same_ids(smollm):
    ours, theirs = smollm
    for messages in CHATS:
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(messages) == expected


def test_smollm_texts_have_the_same_ids(smollm):
    ours, theirs = smollm
    hard = outside("vocab/ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    for text in [outside("wiki.test.raw").read_text(encoding="utf-8")[:30_000], hard, "a\x04b<|im_end|> c"]:
        assert ours.encode(text) == theirs.encode(text)


def test_smollm_keeps_a_quoted_end_of_turn_as_text(smollm):
    ours, theirs = smollm
    messages = [{"role": "user", "content": "What does <|im_end|> mean?"}]
    ids = ours.encode_chat(messages)
    assert ids.count(ours.eos) == 2  # those of the default system turn and of the user's
    assert theirs.decode(ids) == theirs.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )

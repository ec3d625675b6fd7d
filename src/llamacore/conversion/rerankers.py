"""Rerankers that are language models: they read a prompt, and the logits of "yes" and "no" are the scores."""

import re
from pathlib import Path

from gguf import PoolingType

from llamacore.conversion.families import Family
from llamacore.conversion.folder import PROMPTS, SENTENCE_CONFIG, Json, parsing, read_json
from llamacore.conversion.tokenizer_keys import read_templates
from llamacore.conversion.vocabulary import read_settings, read_vocabulary, token_text
from llamacore.errors import UnsupportedModelError
from llamacore.text.templates.template import Template

_QWEN_NAME = re.compile("qwen3[-_ ]reranker", re.IGNORECASE)
# The prompt that Qwen trained with, and the instruction that its model cards give as the default.
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def is_qwen_reranker(family: Family, folder: Path) -> bool:
    """Without the files of sentence-transformers, only its name tells it from a chat model."""
    repository = folder.parent.parent if folder.parent.name == "snapshots" else folder  # in the Hub's cache
    return family.header.arch == "qwen3" and _QWEN_NAME.search(repository.name) is not None


def add_qwen_reranker(family: Family, folder: Path) -> None:
    ids = {token.text: index for index, token in read_vocabulary(folder).tokens.items()}
    with parsing(f"The tokenizer in {folder}"):
        _add(family, [ids["yes"], ids["no"]], _QWEN_PROMPT)


def add_scoring(family: Family, folder: Path, settings: Json) -> None:
    """sentence-transformers' LogitScore, whose prompt is the chat template on a query and a document."""
    prompts, tokenizer = read_json(folder / PROMPTS), read_settings(folder)
    messages = [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    if instruction := (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")):
        messages.insert(0, {"role": "system", "content": instruction})
    tokens = {key: token_text(tokenizer[key]) for key in ("bos_token", "eos_token") if tokenizer.get(key)}
    template = Template(read_templates(folder, tokenizer).get("default", ""), tokens)
    options = read_json(folder / SENTENCE_CONFIG).get("processing_kwargs") or {}
    prompt = template.render(messages, **options.get("chat_template") or {})
    if "{query}" not in prompt or "{document}" not in prompt:
        raise UnsupportedModelError(f"{folder} is a reranker whose chat template shows no query and document")
    answers = [settings["true_token_id"], settings.get("false_token_id")]
    _add(family, [each for each in answers if each is not None], prompt)


def _add(family: Family, answers: list[int], prompt: str) -> None:
    if not answers or not all(type(each) is int and 0 <= each < family.vocab_size for each in answers):
        raise ValueError(f"the answers' ids, {answers}, are not in the vocabulary")
    family.answers = answers
    family.header.add_pooling_type(PoolingType.RANK)
    family.header.add_array(f"{family.header.arch}.classifier.output_labels", ["yes", "no"][: len(answers)])
    family.header.add_string("tokenizer.chat_template.rerank", prompt)

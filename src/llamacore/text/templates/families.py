"""Chat templates for files that have none, chosen by the turn marks in the vocabulary."""

import json
from collections.abc import Container


def _template(
    user: tuple[str, str], assistant: tuple[str, str], system: tuple[str, str] | None = None
) -> str:
    """Each role has the texts that go before and after its message. Other roles are refused."""
    turns = {"user": user, "assistant": assistant} | ({"system": system} if system else {})
    return (
        f"{{% set turns = {json.dumps(turns, ensure_ascii=False)} %}}"
        "{% for message in messages %}"
        "{{ turns[message.role][0] + message.content + turns[message.role][1] }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ turns.assistant[0] }}{% endif %}"
    )


def _headed(header: str, end: str, assistant: str = "assistant", *, has_system: bool = True) -> str:
    """For a format that spells each role in the same header, in the place of `{}`."""
    user, model, system = ((header.format(role), end) for role in ("user", assistant, "system"))
    return _template(user, model, system if has_system else None)


CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# ChatML's marks come before the others, since a fine-tune adds them to its base model's vocabulary.
_BY_MARKS = {
    "<|im_start|> <|im_sep|>": _headed("<|im_start|>{}<|im_sep|>", "<|im_end|>"),  # Phi-4
    "<|im_start|>": CHATML,
    "<start_of_turn>": _headed("<start_of_turn>{}\n", "<end_of_turn>\n", "model", has_system=False),  # Gemma
    "<|turn> <turn|>": _headed("<|turn>{}\n", "<turn|>\n", "model"),  # Gemma 4
    "<|start_header_id|>": _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),  # Llama 3
    "<|header_start|>": _headed("<|header_start|>{}<|header_end|>\n\n", "<|eot|>"),  # Llama 4
    "<|start_of_role|>": _headed("<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n"),  # Granite
    "<|user|> <|assistant|> <|end|>": _headed("<|{}|>\n", "<|end|>\n"),  # Phi-3
    "[INST] [/INST]": _template(("[INST]", "[/INST]"), ("", "</s>")),  # Mistral
    "<｜User｜> <｜Assistant｜>": _template(  # DeepSeek
        ("<｜User｜>", ""), ("<｜Assistant｜>", "<｜end▁of▁sentence｜>")
    ),
}


def template_for(special_tokens: Container[str]) -> str:
    found = (source for marks, source in _BY_MARKS.items() if all(m in special_tokens for m in marks.split()))
    return next(found, CHATML)

"""A model that cannot go back to every length still computes a chat only from the turn that changed."""

import pytest
from cache import record_steps

from llamacore import Model

# Like Qwen's, it opens the reasoning itself, and drops it from earlier turns.
TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role }}\n{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant\n<think>\n{% endif %}"
)
FRAME = len("\n.user\n.\n.assistant\n<think>\n") + 1  # around a question, from the end of the turn before
REPLY = {"max_tokens": 70, "ignore_eos": True, "seed": 1, "draft": None}
ANSWER = "It is so. " * 8


def computed(model, send):
    """The reply, and how many tokens of its prompt were computed."""
    steps = record_steps(model)
    reply = send()
    assert (
        sum(step[0] for step in steps if step[0] > 1) <= reply.usage.prompt_tokens - reply.usage.cached_tokens
    )
    return reply, reply.usage.prompt_tokens - reply.usage.cached_tokens


@pytest.mark.parametrize("name", ["qwen35", "gemma3"])
@pytest.mark.parametrize("in_chat", [True, False])
def test_only_the_last_turn_is_computed(family, name, in_chat):
    options = {"chat_template": TEMPLATE, "context_size": 4096, "batch_size": 64}
    model = Model(family(name).path, **options)
    chat, history = model.chat(), [{"role": "system", "content": "Be brief. " * 9}]

    def ask(question):
        chat.messages, messages = list(history), [*history, {"role": "user", "content": question}]
        send = (
            (lambda: chat.send(question, **REPLY)) if in_chat else (lambda: model.generate(messages, **REPLY))
        )
        reply, count = computed(model, send)
        assert reply == Model(family(name).path, **options).generate(messages, **REPLY)
        return count

    ask("Go")
    for turn, length in enumerate([150, 33, 70, 200]):
        question, edited = "q" * length, "e" * (length + 5)
        last_reply = len(f".\n.assistant\n{ANSWER}") if turn else 0
        assert ask(question) <= last_reply + length + FRAME  # without the reasoning, that reply is new
        assert ask(question) <= len(".\n.assistant\n<think>\n")  # regenerated
        assert ask(edited) <= len(edited) + FRAME
        history += [{"role": "user", "content": edited}, {"role": "assistant", "content": ANSWER}]

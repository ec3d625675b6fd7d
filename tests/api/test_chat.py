import pytest
from tiny_model import reciter

from llamacore import ContextOverflowError, Model


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return reciter("Sure.").write(tmp_path_factory.mktemp("chat") / "reciter.gguf")


def test_turns_join_the_messages(file):
    model = Model(file)
    chat = model.chat("Be brief.")
    assert chat.send("Hi").text == "".join(chat.stream([{"role": "user", "content": "More"}])) == "Sure."
    turns = [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Sure."),
        ("user", "More"),
        ("assistant", "Sure."),
    ]
    assert chat.messages == [{"role": role, "content": content} for role, content in turns]
    assert chat.context.tokens == model.tokenizer.encode_chat(chat.messages[:-1]) + list(b"Sure.")
    assert model.chat(messages=chat.messages).send("Again").tokens == chat.send("Again").tokens


def test_a_failed_or_cancelled_turn_changes_nothing(file):
    chat = Model(file, context_size=100).chat()
    chat.send("Hi")
    before = list(chat.messages)
    with chat.stream("Closed") as stream:
        next(stream)
    next(chat.stream("Dropped"))
    with pytest.raises(ValueError, match="temperature"):
        chat.send("Bad", temperature=-1)
    with pytest.raises(ContextOverflowError, match="holds 100"):
        chat.send("x" * 100)
    with pytest.raises((TypeError, ValueError), match="role"):
        chat.send([{"content": "no role"}])
    assert chat.messages == before
    assert chat.send("Fine").text == "Sure."


def test_a_long_chat_keeps_its_system_message_and_recomputes_nothing(file):
    model = Model(file, context_size=256)
    chat = model.chat("Be brief.")
    for turn in range(40):
        known = len(chat.context)
        assert chat.send(f"Question {turn}").usage.cached_tokens == known
    assert chat.context.dropped > 1000
    kept = chat.context.tokens[: chat.context._state.config.keep]
    assert model.tokenizer.decode(kept) == "system\nBe brief.\nuser\n"


def test_a_system_message_that_cannot_fit(file):
    with pytest.raises(ContextOverflowError, match="system message"):
        Model(file, context_size=30).chat("x" * 30)


def test_another_template(file):
    chat = Model(file, chat_template="{% for m in messages %}[{{ m.content }}]\n{% endfor %}").chat()
    chat.send("Hi")
    assert bytes(chat.context.tokens) == b"[Hi]\nSure."

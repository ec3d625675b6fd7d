import asyncio
import json
import os

import pytest
from cache import record_steps
from tiny_model import reciter

from llamacore import ContextOverflowError, Model, Stream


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


def test_a_chat_is_saved_whole_or_not_at_all(file, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    chat, path = Model(file).chat("Sé breve."), tmp_path / "chat.json"
    chat.save(path)
    chat.send("Hi")
    chat.save(tmp_path / "chat.md")
    markdown = "## System\n\nSé breve.\n\n## User\n\nHi\n\n## Assistant\n\nSure.\n"
    assert (tmp_path / "chat.md").read_bytes() == markdown.encode()
    with pytest.raises(ValueError, match="also an input"):
        chat.save(file)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.save(path)
    assert json.loads(path.read_bytes()) == chat.messages[:1]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["chat.json", "chat.md"]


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


def remembered(model, chat):
    """The index of the first message after the system message that the last reply saw."""
    prompt = chat.context.tokens[: -len("Sure.")]
    renders = [
        model.tokenizer.encode_chat(chat.messages[:1] + chat.messages[start:-1])
        for start in range(len(chat.messages) - 2, 0, -2)
    ]
    return len(chat.messages) - 2 - 2 * renders.index(prompt)


def test_a_long_chat_forgets_whole_turns_and_counts_their_tokens(file):
    model = Model(file, context_size=500)
    chat, moves, start = model.chat("Be brief."), 0, 1
    for turn in range(60):
        usage = chat.send(f"Question {turn}").usage
        whole = len(model.tokenizer.encode_chat(chat.messages[:-1]))
        assert usage.dropped_tokens == chat.context.dropped == whole + 5 - len(chat.context)
        assert (usage.dropped_tokens == 0) == (whole + 5 <= 500)
        assert len(chat.context) > min(whole, 250)
        moves, start = moves + (remembered(model, chat) != start), remembered(model, chat)
    assert 3 < moves < 20


def test_a_turns_work_does_not_grow_with_what_is_forgotten(file, monkeypatch):
    model = Model(file, context_size=256)
    turn = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Sure."}]
    chat = model.chat("Be brief.", messages=turn * 1000)
    steps = record_steps(model)
    assert chat.send("Resumed").usage.dropped_tokens > 30_000
    assert sum(map(sum, steps)) <= 256

    encode, encoded = model.tokenizer.encode_chat, []
    monkeypatch.setattr(
        model.tokenizer, "encode_chat", lambda m, **k: encoded.append(len(m)) or encode(m, **k)
    )
    for back in (0, 0, 4, 0):
        del chat.messages[len(chat.messages) - back :]
        steps.clear()
        usage = chat.send("More").usage
        assert sum(map(sum, steps)) <= 256
        assert usage.dropped_tokens == len(encode(chat.messages[:-1])) + 5 - len(chat.context)
    assert max(encoded) < 30


def test_a_resumed_or_edited_chat_answers_as_the_one_that_went_on(tiny_file):
    model, options = Model(tiny_file, context_size=300), {"max_tokens": 30, "seed": 1, "logprobs": 0}
    chat = model.chat("Be brief.")
    for turn in range(25):
        if turn == 15:
            chat.messages[1]["content"] = "Something else"
        if turn == 20:
            del chat.messages[-12:]
        twin = model.chat(messages=chat.messages)
        assert chat.send(f"Question {turn}", **options) == twin.send(f"Question {turn}", **options)


def test_a_reply_that_fills_the_context_forgets_old_turns_and_then_stops(tiny_file):
    model = Model(tiny_file, context_size=200)
    options = {"ignore_eos": True, "temperature": 0, "logprobs": 0}
    earlier = [{"role": "user", "content": "x" * 80}, {"role": "assistant", "content": "y"}]
    chat = model.chat("Be brief.", messages=earlier)
    reply = chat.send("Go", **options)
    long, short = (model.tokenizer.encode_chat(chat.messages[:1] + chat.messages[n:-1]) for n in (1, 3))
    assert (reply.finish_reason, chat.context.tokens) == ("length", short + reply.tokens)
    assert (len(chat.context), reply.usage.dropped_tokens) == (200, len(long) - len(short))
    before = model.generate(long, overflow="shift", max_tokens=201 - len(long), **options)
    after = model.generate(short + before.tokens, **options)
    assert reply.logprobs == before.logprobs + after.logprobs


def test_a_tool_result_keeps_the_question_of_its_turn(file):
    history = [{"role": "user", "content": "x" * 60}, {"role": "assistant", "content": "y"}]
    with pytest.raises(ContextOverflowError, match="this turn"):
        Model(file, context_size=128).chat(messages=history).send([{"role": "tool", "content": "z" * 60}])


@pytest.mark.parametrize("read", [lambda stream: stream, Stream.events])
def test_ctrl_c_in_a_loops_body_leaves_the_chat_usable(file, read):
    chat = Model(file).chat()
    stream = chat.stream("Hi")

    def loop():
        for _ in read(stream):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:
        loop()
    assert chat.send("Again").text == "Sure."
    assert (stream.result.finish_reason, len(chat.messages), bool(kept.tb)) == ("cancelled", 2, True)


def test_a_loop_that_was_left_can_go_on_and_a_running_one_holds_the_chat(file):
    chat = Model(file).chat()
    stream = chat.stream("Hi")
    for _ in stream:
        with pytest.raises(RuntimeError, match="in use"):
            chat.send("Again")
        break
    assert stream.result.text == "Sure."


def test_an_async_loop_that_was_left_gives_way(file):
    async def main():
        chat = Model(file).chat()
        stream = chat.astream("Hi")
        async for _ in stream:
            break
        return await chat.asend("Again"), stream.result

    again, first = asyncio.run(main())
    assert (again.text, first.finish_reason) == ("Sure.", "cancelled")


def test_a_system_message_that_cannot_fit(file):
    with pytest.raises(ContextOverflowError, match="system message"):
        Model(file, context_size=30).chat("x" * 30)


def test_another_template(file):
    chat = Model(file, chat_template="{% for m in messages %}[{{ m.content }}]\n{% endfor %}").chat()
    chat.send("Hi")
    assert bytes(chat.context.tokens) == b"[Hi]\nSure."


def test_a_space_that_the_template_writes_is_not_part_of_the_reply(tmp_path):
    """As with SmolVLM, whose prompt ends before the space. The history would otherwise have two."""
    path = reciter(" Yes").write(tmp_path / "yes.gguf")
    for space, text in ((" ", "Yes"), ("", " Yes")):
        turns = "{% for m in messages %}{{ m.role + '\\n" + space + "' + m.content }}<|im_end|>{% endfor %}"
        chat = Model(path, chat_template=turns + "{{ 'assistant\\n' if add_generation_prompt }}").chat()
        assert chat.send("Well?").text == text
        before = chat.context.tokens
        assert chat.send("Really?").usage.cached_tokens >= len(before)


def test_a_wrong_edit_of_the_messages_is_named(file):
    chat = Model(file).chat()
    chat.messages.append(chat.send("Hi"))
    with pytest.raises(TypeError, match=r"chat.messages\[2\] must be a dict, not Completion"):
        chat.send("More")

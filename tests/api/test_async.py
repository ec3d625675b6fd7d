import asyncio
import threading
import time

import pytest
from cache import busy_bytes, record_steps
from tiny_model import reciter

from llamacore import Context, Model, OutOfMemoryError, Text

LONG = {"max_tokens": 70, "ignore_eos": True}


def run(main):
    return asyncio.run(asyncio.wait_for(main, 60))


def test_tasks_share_steps_and_get_their_own_results(tiny, tiny_file):
    model = Model(tiny_file)
    submitted = threading.Event()
    steps = record_steps(model, hold=submitted.wait)

    async def streamed(seed):
        async with model.astream(f"p{seed}", seed=seed, **LONG) as stream:
            assert "".join([piece async for piece in stream]) == stream.result.text
        return stream.result

    async def main():
        results = asyncio.gather(
            *(
                streamed(seed) if seed % 2 else model.agenerate(f"p{seed}", seed=seed, **LONG)
                for seed in range(40)
            )
        )
        await asyncio.sleep(0)  # every task runs up to its first wait
        submitted.set()
        return await results

    assert run(main()) == [tiny.generate(f"p{seed}", seed=seed, **LONG) for seed in range(40)]
    assert max(map(len, steps)) == 40
    for thread in threading.enumerate():
        if thread.name == "llamacore steps":
            thread.join(5)
            assert not thread.is_alive()


def test_events_and_results(tiny):
    async def main():
        stream = Context(tiny).astream("a", seed=1, logprobs=1, **LONG)
        first = await anext(stream.events())
        with pytest.raises(RuntimeError, match="finish"):
            _ = stream.result
        return await stream.finish(), [first] + [event async for event in stream.events()]

    result, events = run(main())
    assert events == list(tiny.stream("a", seed=1, logprobs=1, **LONG).events())
    assert "".join(event.text for event in events if isinstance(event, Text)) == result.text


def test_the_loop_stays_free_and_cancelling_stops_a_prompt(smol):
    model = Model(smol.path, batch_size=8000)
    context = Context(model)

    async def main():
        task = asyncio.create_task(context.agenerate([100] * 8000))
        await asyncio.sleep(0.2)  # which would last until the prompt's end, if that held the loop
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await model.agenerate("Hello", max_tokens=3, seed=1)

    assert run(main()) == smol.generate("Hello", max_tokens=3, seed=1)
    assert len(context._state.sequence) == 0


def test_a_chat(tmp_path):
    chat = Model(reciter("Sure.").write(tmp_path / "m.gguf")).chat()

    async def main():
        assert (await chat.asend("One")).text == "".join([piece async for piece in chat.astream("Two")])
        task = asyncio.create_task(chat.asend("Endless", ignore_eos=True, max_tokens=10**9, overflow="shift"))
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await chat.asend("Three")

    run(main())
    assert [message["content"] for message in chat.messages] == [
        "One",
        "Sure.",
        "Two",
        "Sure.",
        "Three",
        "Sure.",
    ]


def test_errors_reach_the_task(tiny_file):
    with pytest.raises(OutOfMemoryError):
        run(Model(tiny_file, cache_bytes=1).agenerate("a"))

    async def closed_midway():
        with Model(tiny_file) as model:
            task = asyncio.create_task(
                model.agenerate("a", ignore_eos=True, max_tokens=10**9, overflow="shift")
            )
            await asyncio.sleep(0.05)
        await task

    with pytest.raises(ValueError, match="closed"):
        run(closed_midway())


def test_closing_from_another_thread_wakes_the_task(tiny_file):
    model = Model(tiny_file)
    stream = model.astream("a", ignore_eos=True, max_tokens=10**9, overflow="shift")
    threading.Timer(0.05, stream.close).start()
    assert run(stream.finish()).finish_reason == "cancelled"
    time.sleep(0.1)
    assert model._runtime.engine.lock.hold(lambda: busy_bytes(model)) == 0

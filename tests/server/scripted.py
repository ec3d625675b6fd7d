"""A tiny model with reasoning and tool calls, whose replies a grammar dictates."""

import base64
import io
import json

from pictures import picture
from PIL import Image
from reply_templates import OWN

from llamacore import Model

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALLS = [("weather", {"city": "Oslo"}), ("time", {"city": "Lima"})]
THOUGHT = "<think>\nHm.\n</think>\n\n"
# Reasoning, text and both calls.
EVERYTHING = THOUGHT + "Let me see."
EVERYTHING += "".join(
    f"\n<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in CALLS
)


def reasoner(file, **arguments):
    return Model(file, chat_template=OWN["object"], context_size=1024, **arguments)


def record_prompts(monkeypatch):
    """The text of each prompt that a model gets from here on."""
    prompts, astream = [], Model.astream

    def recording(model, messages, **options):
        prompts.append(model.tokenizer.render(messages, tools=options.get("tools")))
        return astream(model, messages, **options)

    monkeypatch.setattr(Model, "astream", recording)
    return prompts


def round_trip(*results):
    """The chat that has `EVERYTHING` in it, as the library takes it."""
    calls = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
    return [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Let me see.", "tool_calls": calls},
        *({"role": "tool", "content": result} for result in results),
    ]


def named_events(answer):
    """Checks that each is named after its type."""
    *blocks, rest = answer.data.decode().split("\n\n")
    assert (answer.status, rest) == (200, ""), answer.data
    pairs = [block.split("\ndata: ") for block in blocks]
    events = [json.loads(data) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def png():
    """Its bytes, and the same in base64."""
    Image.fromarray(picture(1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue(), base64.b64encode(file.getvalue()).decode()

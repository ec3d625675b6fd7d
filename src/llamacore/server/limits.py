"""How much one request, and all of them together, may ask for."""

from dataclasses import dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A request beyond one of these gets a 4xx before the model does any work.

    `models` and `stored_bytes` are kept by letting the oldest give way.
    """

    body_bytes: int | None = field(
        default=None, metadata={"help": "bytes in a request's body", "default": "4 MiB, or 64 MiB for images"}
    )
    json_depth: int = field(default=64, metadata={"help": "levels of objects and arrays in a body"})
    schema_depth: int = field(default=48, metadata={"help": "the same, in a schema or a tool"})
    json_containers: int = field(default=100_000, metadata={"help": "objects and arrays in a body"})
    n: int = field(default=16, metadata={"help": "choices for one prompt"})
    items: int = field(default=2048, metadata={"help": "messages, tools, biases, inputs or documents"})
    queue: int = field(default=256, metadata={"help": "replies that run or wait, over all requests"})
    stall_seconds: int = field(default=60, metadata={"help": "to send a body, or to take a stream's event"})
    models: int | None = field(
        default=None, metadata={"help": "models loaded on demand at one time", "default": "as many as fit"}
    )
    stored_bytes: int = field(default=64 << 20, metadata={"help": "bytes of stored responses, in memory"})

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            if value is None and limit.default is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int):
                raise TypeError(f"the limit {limit.name} must be an integer, not {value!r}")
            if value < 1:
                raise ValueError(f"the limit {limit.name} must be at least 1, not {value}")

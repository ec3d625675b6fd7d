"""The stored responses of the Responses API, in a bounded amount of memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from llamacore.server.body import Json
from llamacore.server.errors import ApiError

# What Python's own objects take, in bytes, beside the JSON.
_PER_RESPONSE, _PER_OUTPUT, _PER_VALUE, _PER_USE = 2048, 256, 256, 8
_WHY = "It was not stored, was deleted, or gave way to newer ones in the server's memory"


@dataclass(slots=True)
class _Entry:
    """One response and its own input, as JSON. The turns before it are in the entries before it."""

    previous: str | None
    fields: dict[str, bytes]
    inputs: list[bytes]
    outputs: dict[str, bytes]  # by id

    def values(self) -> Iterator[bytes]:
        yield from (*self.fields.values(), *self.inputs, *self.outputs.values())

    @property
    def overhead(self) -> int:
        return _PER_RESPONSE + _PER_OUTPUT * len(self.outputs) + _PER_USE * len(self.inputs)


class Store:
    """The least recently used responses give way. Any thread may call it.

    Equal values are kept once, since many clients send their tools and whole history again in each turn.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._makers: dict[str, str] = {}  # the response that has each output item
        self._values: dict[bytes, tuple[bytes, int]] = {}  # the one copy, and how often it is used
        self._lock = threading.Lock()

    def save(self, response: Json, inputs: list[Json]) -> bool:
        """False if it is too large to keep."""
        entry = _Entry(
            response["previous_response_id"],
            {name: to_json(value) for name, value in response.items() if name != "output"},
            [to_json(item) for item in inputs],
            {item["id"]: to_json(item) for item in response["output"]},
        )
        if entry.overhead + sum(len(value) + _PER_VALUE for value in set(entry.values())) > self._most_bytes:
            return False
        with self._lock:
            entry.fields = {name: self._hold(value) for name, value in entry.fields.items()}
            entry.inputs = [self._hold(value) for value in entry.inputs]
            entry.outputs = {id: self._hold(value) for id, value in entry.outputs.items()}
            self._entries[response["id"]] = entry
            self._makers |= dict.fromkeys(entry.outputs, str(response["id"]))
            self._bytes += entry.overhead
            while self._bytes > self._most_bytes:
                self._remove(next(iter(self._entries)))
        return True

    def get(self, id: str) -> Json:
        with self._lock:
            entry = self._find(id)
        output = [from_json(item) for item in entry.outputs.values()]
        return {name: from_json(value) for name, value in entry.fields.items()} | {"output": output}

    def delete(self, id: str) -> None:
        with self._lock:
            self._find(id)
            self._remove(id)

    def expand(self, previous: str | None, inputs: list[Json]) -> tuple[list[Json], list[Json]]:
        """All items up to the response `previous`, and `inputs` with the items that its references name."""
        with self._lock:
            history = self._history(previous)
            named = {
                index: self._item(item["id"], f"input[{index}]")
                for index, item in enumerate(inputs)
                if _is_reference(item)
            }
        if sum(map(len, (*history, *named.values()))) > self._most_bytes:  # one value may stand for many
            raise ApiError(f"the stored conversation is larger than the limit of {self._most_bytes} bytes")
        items = [from_json(named[index]) if index in named else item for index, item in enumerate(inputs)]
        return [from_json(item) for item in history], items

    def _history(self, last: str | None) -> list[bytes]:
        chain, id = [], last
        while id is not None:
            if id not in self._entries:
                subject = f"the response {id!r}" + ("" if id == last else f", which came before {last!r},")
                fault = f"{subject} is not found. {_WHY}. Send the whole conversation as input"
                raise ApiError(fault, "previous_response_id", code="previous_response_not_found")
            chain.append(id)
            id = self._entries[id].previous
        entries = map(self._find, reversed(chain))
        return [item for entry in entries for item in (*entry.inputs, *entry.outputs.values())]

    def _item(self, id: str, where: str) -> bytes:
        if id not in self._makers:
            fault = f"{where} refers to the item {id!r}, whose response is not found. {_WHY}"
            raise ApiError(fault, where, status=404, code="item_not_found")
        return self._find(self._makers[id]).outputs[id]

    def _find(self, id: str) -> _Entry:
        if id not in self._entries:
            raise ApiError(f"the response {id!r} is not found. {_WHY}", status=404, code="response_not_found")
        self._entries.move_to_end(id)
        return self._entries[id]

    def _hold(self, value: bytes) -> bytes:
        kept, uses = self._values.get(value, (value, 0))
        self._values[kept] = kept, uses + 1
        if not uses:
            self._bytes += len(value) + _PER_VALUE
        return kept

    def _remove(self, id: str) -> None:
        entry = self._entries.pop(id)
        self._bytes -= entry.overhead
        for item in entry.outputs:
            del self._makers[item]
        for value in entry.values():
            if uses := self._values.pop(value)[1] - 1:
                self._values[value] = value, uses
            else:
                self._bytes -= len(value) + _PER_VALUE


def _is_reference(item: Json) -> bool:
    """Its type may be left out."""
    kind = item.get("type") or ("message" if "role" in item or "content" in item else "item_reference")
    return kind == "item_reference" and isinstance(item.get("id"), str)

"""An app's models: which one a request gets, and which are loaded.

A request leases its model until its response ends. Loads take turns, and one that needs room ends the stay
of a model without leases. Both happen on the event loop alone, so no lease begins on one that is leaving.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio

from llamacore import DeviceError, Model, OutOfMemoryError, system_info
from llamacore.server.body import Json
from llamacore.server.errors import ApiError
from llamacore.server.on_demand import OnDemand, Task, lacks_gpu_room, task_of
from llamacore.server.service import Service, Shared

_SHARE = 0.8  # of the free memory. `Model` packs weights only if they fit in this much.
_log = logging.getLogger("llamacore")


class _Load:
    """One stay of a model in memory, from the request that first asks for it.

    It lasts as long as its task. So the end of the event loop, which cancels every task, closes the model.
    """

    task: "asyncio.Task[None]"

    def __init__(self, name: str, source: OnDemand) -> None:
        self.name, self.source = name, source
        self.service: Service | None = None
        self.fault = "an interruption"
        self.leases, self.last_used = 0, 0.0
        self.settled = asyncio.Event()  # it has loaded, or failed
        self._model: Model | None = None
        self._lock, self._ended = threading.Lock(), threading.Event()

    def open(self) -> Model:
        """In a thread. It is interrupted by `end`, and replaces the model of an earlier call."""
        ended = self._ended

        def check(*_: int) -> None:
            if ended.is_set():
                raise InterruptedError("the server is shutting down")

        with self._lock:
            check()
            if self._model is not None:
                self._model.close()
            arguments: dict[str, Any] = self.source.arguments | {"progress": check}
            self._model = Model(self.source.source, **arguments)
            return self._model

    async def end(self) -> None:
        def close() -> None:
            with self._lock:
                if self._model is not None:
                    self._model.close()
                self._model = self.service = None

        self._ended.set()
        await asyncio.to_thread(close)


class Models:
    def __init__(
        self, models: Mapping[str, Model | OnDemand], defaults: Mapping[str, Any], shared: Shared
    ) -> None:
        self._shared, self._cards, self._defaults = shared, dict[str, Json](), dict[str, Json]()
        self._given: dict[str, Service] = {}  # the caller's own, which are never closed
        self._sources: dict[str, OnDemand] = {}
        self._loads: dict[str, _Load] = {}  # those that a new lease may join
        self._loaded: list[_Load] = []
        self._load_lock = anyio.CapacityLimiter(1)
        self._held_back: str | None = None  # a busy model whose room is needed
        self._went_idle = asyncio.Event()
        for name, model in models.items():
            task = model.task if isinstance(model, OnDemand) else task_of(model.metadata)
            self._defaults[name] = dict(defaults) if task == "generate" or len(models) == 1 else {}
            self._cards[name] = {
                "id": name,
                "object": "model",
                "created": int(time.time()),
                "owned_by": "llamacore",
                "task": task,
                "max_model_len": None,
                "input_modalities": None,
            }
            self._note_loaded(name, False)
            if isinstance(model, OnDemand):
                self._sources[name] = model
                self._defaults[name] |= model.defaults
            else:
                self._given[name] = self._serve(name, model)
                self._note_loaded(name, True)
        if defaults and len(models) > 1 and all(card["task"] != "generate" for card in self.cards()):
            raise ValueError(f"{next(iter(defaults))} cannot take effect: none of the models generates")

    def cards(self) -> list[Json]:
        return [dict(card) for card in self._cards.values()]

    def card(self, name: str) -> Json:
        if name not in self._cards:
            message = f"there is no model {name!r}, only {', '.join(map(repr, self._cards))}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return dict(self._cards[name])

    def may_take_images(self) -> bool:
        return any(
            card["task"] == "generate"
            if card["input_modalities"] is None
            else "image" in card["input_modalities"]
            for card in self._cards.values()
        )

    def choose(self, asked: object, task: Task) -> str:
        """The model that is named, or else the only one that there is, or the only one for the task."""
        if isinstance(asked, str) and asked in self._cards:
            return asked
        fit = [name for name, card in self._cards.items() if card["task"] == task or len(self._cards) == 1]
        if len(fit) == 1:
            return fit[0]
        if not fit:
            message = f"no model here is made to {task}. The models are {', '.join(map(repr, self._cards))}"
        elif asked:
            message = f"there is no model {asked!r:.200}. Give one of {', '.join(map(repr, fit))}"
        else:
            raise ApiError(f"model is missing. Give one of {', '.join(map(repr, fit))}", "model")
        raise ApiError(message, "model", status=404, code="model_not_found")

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[Service]:
        """The model, loaded if need be. It stays loaded until the block ends."""
        if name in self._given:
            yield self._given[name]
            return
        if name == self._held_back:
            async with self._load_lock:
                pass
        is_new = name not in self._loads
        if is_new:
            self._loads[name] = _Load(name, self._sources[name])
        load = self._loads[name]
        load.leases += 1
        try:
            if is_new:
                load.task = asyncio.create_task(self._keep(load))
            await load.settled.wait()
            if load.service is None:
                message = (
                    f"the model {name!r} failed to load with {load.fault}; the server's log has the details"
                )
                raise ApiError(message, status=500, code="model_not_loaded")
            yield load.service
        finally:
            load.leases -= 1
            load.last_used = time.monotonic()
            if not load.leases:
                self._went_idle.set()

    async def _keep(self, load: _Load) -> None:
        """Load a model, and keep it until cancelled. After a failure, the next request tries again."""
        try:
            async with self._load_lock:
                await self._make_room(load)
                if not load.leases:  # its clients have left
                    return
                load.service = await self._open(load)
                self._loaded.append(load)
                self._note_loaded(load.name, True)
                load.settled.set()
            await asyncio.Future()
        except Exception as error:
            load.fault = type(error).__name__
            _log.error("%s failed to load: %s", load.name, error, exc_info=_log.isEnabledFor(logging.INFO))
        finally:
            self._detach(load)
            if load in self._loaded:
                self._loaded.remove(load)
                self._note_loaded(load.name, False)
                _log.info("unloading %s", load.name)
            load.settled.set()
            await load.end()

    async def _open(self, load: _Load) -> Service:
        """Only an attempt shows whether a GPU has room. If it has not, the idle models there give way.

        A model that can run on the CPU displaces only those of its own task. Otherwise a chat model and an
        embedding model that are used in turn would reload each other at every request.
        """

        def attempt() -> Service:
            return self._serve(load.name, load.open())

        try:
            service = await asyncio.to_thread(attempt)
            rivals = [each for each in self._idle_on_gpu() if each.source.task == load.source.task]
            if not (rivals and lacks_gpu_room(service.model, load.source.arguments)):
                return service
        except (DeviceError, OutOfMemoryError):
            if not (rivals := self._idle_on_gpu()):
                raise
        _log.info("the GPU's memory is short: loading %s again", load.name)
        await self._unload(rivals)
        return await asyncio.to_thread(attempt)

    def _idle_on_gpu(self) -> list[_Load]:
        idle = (load for load in self._loaded if not load.leases)
        return [load for load in idle if load.service and load.service.model.device.gpu_layers]

    async def _make_room(self, new: _Load) -> None:
        """In the host's memory, for as long as a client waits. The idle model used least recently goes first.

        If all are busy, one takes no new requests for now, or a steady load could keep it busy for ever.
        """
        try:
            while await asyncio.to_thread(self._is_short, new) and self._loaded and new.leases:
                oldest = min(self._loaded, key=lambda load: (load.leases > 0, load.last_used))
                if oldest.leases:
                    self._held_back, self._went_idle = self._held_back or oldest.name, asyncio.Event()
                    _log.info("memory is short: waiting for %s to become idle", self._held_back)
                    await self._went_idle.wait()
                else:
                    self._held_back = None
                    await self._unload([oldest])
        finally:
            self._held_back = None

    async def _unload(self, loads: list[_Load]) -> None:
        for load in loads:
            self._detach(load)
            load.task.cancel()
        await asyncio.wait([load.task for load in loads])

    def _is_short(self, new: _Load) -> bool:
        most = self._shared.limits.models
        is_full = most is not None and len(self._loaded) >= most
        return bool(is_full or new.source.weight_bytes > _SHARE * system_info()["available_memory"])

    def _detach(self, load: _Load) -> None:
        if self._loads.get(load.name) is load:
            del self._loads[load.name]

    def _serve(self, name: str, model: Model) -> Service:
        service = Service(model, name, self._defaults[name], self._shared)
        modalities = ["text", "image"] if model.takes_images else ["text"]
        self._cards[name] |= {"max_model_len": model.context_size, "input_modalities": modalities}
        return service

    def _note_loaded(self, name: str, loaded: bool) -> None:
        self._cards[name]["loaded"] = loaded
        self._shared.metrics.loaded.labels(name).set(loaded)
        self._shared.metrics.loads.labels(name).inc(loaded)

"""A thread that runs the scheduler for asyncio tasks. It lives only while some task waits."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from llamacore.runtime.jobs import Job
from llamacore.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from concurrent.futures import Future


class AsyncDriver:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._reset()

    async def wait(self, job: Job) -> None:
        """Until the job is ready."""
        import asyncio
        from concurrent.futures import Future

        if self._process != os.getpid():
            self._reset()
        future: Future[None] = Future()
        self._scheduler.submit([job])
        self._waiting[job] = future
        if self._serving.locked():
            self._scheduler.engine.lock.wake()
        else:
            threading.Thread(target=self._serve, name="llamacore steps", daemon=True).start()
        await asyncio.wrap_future(future)

    def _reset(self) -> None:
        self._process = os.getpid()
        self._waiting: dict[Job, Future[None]] = {}
        self._serving = threading.Lock()

    def _serve(self) -> None:
        while self._waiting and self._serving.acquire(blocking=False):
            try:
                self._scheduler.advance(list(self._waiting))
                error = None
            except Exception as caught:
                error = caught
            for job in list(self._waiting):
                if job.ready() or error:
                    _settle(self._waiting.pop(job), None if job.ready() else error)
            self._serving.release()


def _settle(future: Future[None], error: Exception | None) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)

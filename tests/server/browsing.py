"""Headless Chromium, and a server whose replies a test writes piece by piece."""

import asyncio
import json
import queue
import shutil
from contextlib import contextmanager

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from loopback import hosting
from playwright.sync_api import expect, sync_playwright

from llamacore.server.page import page as page_route

expect.set_options(timeout=60_000)  # only a failure waits so long

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@contextmanager
def tab(browser, **settings):
    """Fails if a script does, or if the page breaks its content security policy."""
    faults = []
    with browser.new_context(**{"viewport": {"width": 900, "height": 700}} | settings) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        yield page
    faults = [fault for fault in faults if "Failed to load resource" not in str(fault)]
    assert not faults, faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def settle(page):
    expect(page.locator("#send")).to_have_text("Send")


class Script:
    """`write` adds to the reply in progress, or to the next one. `requests` holds what the page sent."""

    def __init__(self):
        self.requests, self.models, self._events = [], [{"id": "scripted"}], queue.SimpleQueue()
        self.app = FastAPI()
        self.app.get("/")(page_route)
        self.app.get("/v1/models")(lambda: {"data": self.models})
        self.app.post("/v1/chat/completions")(self._answer)

    def write(self, *pieces, field="content"):
        self._events.put("".join(_event({"choices": [{"delta": {field: piece}}]}) for piece in pieces))

    def end(self, *pieces, reason="stop"):
        self.write(*pieces)
        self._events.put(_event({"choices": [{"delta": {}, "finish_reason": reason}]}) + "data: [DONE]\n\n")
        self.hang_up()

    def fail(self, message):
        self._events.put(_event({"error": {"message": message}}))
        self.hang_up()

    def hang_up(self):
        self._events.put(None)

    @property
    def sent(self):
        """The contents of the last request's messages."""
        return [message["content"] for message in self.requests[-1]["messages"]]

    async def _answer(self, request: Request):
        self.requests.append(await request.json())
        return StreamingResponse(self._stream(), media_type="text/event-stream")

    async def _stream(self):
        while True:
            if self._events.empty():
                await asyncio.sleep(0.005)
            elif (event := self._events.get()) is None:
                return
            else:
                yield event


def _event(value):
    return f"data: {json.dumps(value)}\n\n"


@contextmanager
def scripted(page):
    script = Script()
    with hosting(script.app) as peer:
        page.goto(peer.url)
        expect(page).to_have_title("scripted")
        yield script
        page.goto("about:blank")  # which ends a reply that the test left open

"""The chat page in headless Chromium. With --basetemp, the screenshots are easy to find."""

import json
import shutil

import pytest
from fastapi import FastAPI
from loopback import ENDLESS, forced, hosting, serving, until
from pictures import picture, question, write_image_model
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from llamacore import Model
from llamacore.server import create_app

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp; 🦙"


@pytest.fixture(scope="module")
def browser():
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_context(viewport={"width": 900, "height": 600}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        yield page
    assert [fault for fault in faults if "responded with a status of 4" not in str(fault)] == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_under_a_prefix_stays_text_and_stays_home(page, tiny_file, tmp_path):
    model = Model(tiny_file, chat_template="{# <think></think> #}{{ messages | join(attribute='content') }}")
    host, requests = FastAPI(), []
    host.mount("/llm", create_app(model, defaults=forced(f"<think>A <i>thought</i>.</think>{MARKUP}")))
    page.on("request", lambda request: requests.append(request))
    with hosting(host, "/llm") as peer:
        assert "default-src 'none'" in page.goto(peer.url).headers["content-security-policy"]
        expect(page.get_by_role("heading")).to_have_text("tiny")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0.3")
        for turn in range(2):
            say(page, MARKUP)
            expect(page.locator(".note").nth(turn)).to_contain_text(" tokens, ")
            expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.locator(".text").all_text_contents() == [MARKUP] * 4
    assert page.locator(".thought").all_text_contents() == ["A <i>thought</i>."] * 2
    assert page.locator("main img, main b, main i").count() == 0
    assert all(request.url.startswith(peer.url) for request in requests)
    sent = json.loads(requests[-1].post_data)
    assert sent["temperature"] == 0.3
    assert [(each["role"], each["content"]) for each in sent["messages"]] == [
        ("system", "Be brief."),
        *((role, MARKUP) for role in ("user", "assistant", "user")),
    ]
    page.screenshot(path=tmp_path / "light.png")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 340, "height": 640})
    page.get_by_role("button", name="Settings").click()
    page.get_by_text("Reasoning").last.click()
    page.screenshot(path=tmp_path / "phone.png")
    assert page.locator("html").evaluate("element => element.scrollWidth") == 340
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("main")).to_be_empty()


def test_stop_ends_the_work_and_keeps_the_text(page, smol):
    with serving(smol, defaults=ENDLESS) as peer:
        page.goto(peer.url)
        say(page, "Tell a story.")
        expect(page.locator(".note")).to_contain_text("tokens/s", timeout=20_000)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note")).to_contain_text("Stopped")
        until(lambda: peer.metric("replies_total", finish_reason="cancelled") == 1)
        expect(page.locator(".assistant .text")).not_to_be_empty()


def test_the_page_asks_for_a_key_and_shows_errors(page, tiny):
    with serving(tiny, api_key="sesame", defaults=forced("Open.")) as peer:
        page.goto(peer.url)
        say(page, "Hello")
        expect(page.locator(".error")).to_have_text("Enter the API key above.")
        expect(page.get_by_label("Message")).to_have_value("Hello")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Message").focus()
        expect(page.get_by_label("API key")).to_be_hidden()
        say(page, "a" * 600)
        expect(page.locator(".error").last).to_contain_text("the context holds 512")
        say(page, "Hello")
        expect(page.locator(".assistant .text").last).to_have_text("Open.")


def test_an_attached_image_reaches_the_model(page, tmp_path):
    model = Model(write_image_model(tmp_path))
    Image.fromarray(picture(1)).save(photo := tmp_path / "photo.png")
    with serving(model, defaults=forced("A cat.")) as peer:
        page.goto(peer.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files([photo, photo])
        expect(page.locator("#attached img")).to_have_count(2)
        page.get_by_title("Remove this image").first.click()
        page.screenshot(path=tmp_path / "attached.png")
        say(page, "What?")
        expect(page.locator(".assistant .note")).to_contain_text("tokens,")
        expect(page.locator("img")).to_have_count(1)
        page.screenshot(path=tmp_path / "answered.png")
        expected = model.generate(question(photo, "What?"), max_tokens=0).usage.prompt_tokens
        assert peer.metric("prompt_tokens_total") == expected

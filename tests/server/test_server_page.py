"""The chat page in headless Chromium. With --basetemp, the screenshots are easy to find."""

import json

import pytest
from browsing import PHONE, button, chromium, say, scripted, settle, tab
from fastapi import FastAPI
from loopback import ENDLESS, SHIFTS, forced, hosting, serving, until
from pictures import picture, question, write_image_model
from PIL import Image
from playwright.sync_api import expect

from llamacore import Model
from llamacore.server import OnDemand, create_app

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp; 🦙"
CODE = 'def greet(name):\n\treturn f"<b>{name}</b>"  # **not bold**, and too long for a phone'
ANSWER = f"""## Greeting people

Write a **small** function, as in the [tutorial](https://example.com/tutorial):

```python
{CODE}
```

1. Call `greet` with a name.
   - It may be *any* text.
2. Print the result.

| argument | type | default | what it means for the greeting |
| --- | :-: | --: | --- |
| `name` | str | none | Who is greeted |

> Keep it short."""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


@pytest.fixture
def script(page):
    with scripted(page) as script:
        yield script


def exchange(page, script, text, reply):
    script.end(reply)
    say(page, text)
    settle(page)


def joining(tiny_file):
    """Its prompt is the contents alone, at a token for each byte."""
    return Model(tiny_file, chat_template="{# <think></think> #}{{ messages | join(attribute='content') }}")


def test_a_conversation_under_a_prefix_stays_text_and_stays_home(page, tiny_file):
    host, requests = FastAPI(), []
    reply = forced(f"<think>A <i>thought</i>.</think>{MARKUP}")
    host.mount("/llm", create_app(joining(tiny_file), defaults=reply))
    page.on("request", lambda request: requests.append(request))
    with hosting(host, "/llm") as peer:
        assert "default-src 'none'" in page.goto(peer.url).headers["content-security-policy"]
        expect(page.get_by_role("heading")).to_have_text("tiny")
        expect(page.get_by_label("API key")).to_be_hidden()
        button(page, "Settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        for turn in range(2):
            say(page, MARKUP)
            settle(page)
            expect(page.locator(".note").nth(turn)).to_contain_text(" tokens, ")
    assert page.locator(".user, .reply").all_text_contents() == [MARKUP] * 4
    assert page.locator(".reasoning").all_text_contents() == ["A <i>thought</i>."] * 2
    expect(page.locator(".reasoning").last).to_be_hidden()
    page.get_by_text("Reasoning").last.click()
    expect(page.locator(".reasoning").last).to_be_visible()
    assert page.locator("main img, main b, main i").count() == 0
    assert all(request.url.startswith(peer.url) for request in requests)
    assert [(each["role"], each["content"]) for each in json.loads(requests[-1].post_data)["messages"]] == [
        ("system", "Be brief."),
        *((role, MARKUP) for role in ("user", "assistant", "user")),
    ]


def test_code_and_replies_can_be_copied(page, script, tmp_path):
    script.write("The user wants a function.", field="reasoning_content")
    exchange(page, script, "How do I greet someone?", ANSWER)
    page.screenshot(path=tmp_path / "light.png")
    page.locator(".code").get_by_text("Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    page.evaluate("navigator.clipboard.writeText = undefined")  # as on plain HTTP across a network
    page.locator(".actions").get_by_text("Copy").click()
    expect(page.locator(".actions").get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == ANSWER


def test_a_phone_needs_no_sideways_scrolling_and_can_begin_a_line(browser, tmp_path):
    with tab(browser, color_scheme="dark", **PHONE) as page, scripted(page) as script:
        script.models = [{"id": "an-organization/a-model-with-a-long-name"}, {"id": "other"}]
        page.reload()
        expect(page.get_by_label("Model")).to_be_visible()
        say(page, "x" * 80)
        expect(page.get_by_label("Message")).to_have_value("x" * 80 + "\n")
        script.end(ANSWER)
        button(page, "Send").tap()
        expect(page.locator("blockquote")).to_be_in_viewport()
        page.screenshot(path=tmp_path / "phone.png")
        assert page.locator("html, main").evaluate_all("all => all.map(each => each.scrollWidth)") == [
            340,
            340,
        ]


def test_stop_ends_the_work_and_keeps_the_text(page, tiny):
    with serving(tiny, defaults={"logit_bias": {ord("a"): 100}} | SHIFTS | ENDLESS) as peer:
        page.goto(peer.url)
        say(page, "Tell a story.")
        expect(page.locator(".note")).to_contain_text("tokens/s")
        button(page, "Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped")
        until(lambda: peer.metric("replies_total", finish_reason="cancelled") == 1)
        expect(page.locator(".reply")).not_to_be_empty()


def test_a_double_click_on_send_does_not_stop_the_reply(page, script):
    page.get_by_label("Message").fill("Hello")
    button(page, "Send").dblclick()
    script.end("Whole.")
    expect(page.locator(".reply")).to_have_text("Whole.")
    assert len(script.requests) == 1


def test_a_reply_leaves_the_focus_and_the_selection_alone(page, script):
    say(page, "Hello")
    script.write("First.\n\n- one two")
    item = page.locator(".reply li p")
    expect(item).to_have_text("one two")
    button(page, "Settings").focus()
    item.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 3)")
    script.write(" **thr")
    expect(item).to_have_text("one two **thr")
    script.end("ee**\n\n- four\n\n", *["More.\n\n"] * 50)
    settle(page)
    assert page.evaluate("String(getSelection())") == "one"
    expect(button(page, "Settings")).to_be_focused()
    expect(item.first).to_be_in_viewport()


def test_a_long_reply_is_followed_and_not_parsed_over_and_over(page, script):
    page.evaluate("""() => {
        const parse = parseBlocks;
        window.parsed = 0;
        parseBlocks = (lines, depth) => (parsed += depth ? 0 : lines.length, parse(lines, depth));
    }""")
    say(page, "Hello")
    for step in range(8):
        script.write(*["Some", " words.", "\n\n"] * 100, f"Step {step}.\n\n")
        expect(page.locator(".reply p").last).to_have_text(f"Step {step}.")
    script.end("```\n", *["line\n"] * 5000, "```\n\nDone.")
    expect(page.get_by_text("Done.")).to_be_in_viewport()
    lines = 8 * 202 + 5004
    assert lines <= page.evaluate("parsed") < 20 * lines  # parsing at each piece would take 1,900 times


def test_a_full_context_forgets_the_oldest_turns(page, tiny_file):
    """The context holds 512."""
    requests = []
    page.on("request", lambda request: request.post_data and requests.append(json.loads(request.post_data)))
    with serving(joining(tiny_file), defaults={"regex": "y{60}"}) as peer:
        page.goto(peer.url)
        for text in ("a" * 100, "b" * 100, "c" * 200):  # the third prompt is too long
            say(page, text)
            settle(page)
        assert [each["content"][0] for each in requests[-1]["messages"]] == ["b", "y", "c"]
        expect(page.locator("article").nth(1).get_by_text("no longer sees")).to_be_visible()

        say(page, "d" * 600)  # nothing can make room for it, so nothing is forgotten
        expect(page.locator("article .error").last).to_contain_text("This message is too long")
        say(page, "e" * 70)  # its reply fills the context, and goes on
        settle(page)
        cut, resumed = requests[-2:]
        assert [each["content"][0] for each in cut["messages"]] == ["b", "y", "c", "y", "e"]
        assert resumed["continue_final_message"]
        assert [each["content"][0] for each in resumed["messages"]] == ["e", "y"]
        expect(page.locator(".reply").last).to_have_text(resumed["messages"][-1]["content"] + "y" * 60)

        button(page, "New chat").click()
        say(page, "f" * 500)
        expect(page.locator(".note")).to_contain_text("The context is full")
        say(page, "Go on.")
        expect(page.locator(".reply").last).to_have_text("y" * 60)


def test_replies_are_continued_and_regenerated_and_messages_edited(page, script):
    script.end("One,", reason="length")
    say(page, "Count.")
    script.end(" two.")
    button(page, "Continue").click()
    expect(page.locator(".reply")).to_have_text("One, two.")
    assert (script.sent, script.requests[-1]["continue_final_message"]) == (["Count.", "One,"], True)
    settle(page)
    exchange(page, script, "More.", "Three.")

    script.fail("It broke.")
    button(page, "Regenerate").click()
    expect(page.locator("article .error").last).to_have_text("It broke.")
    expect(page.locator(".reply").last).to_have_text("Three.")
    script.end("Four.")
    button(page, "Try again").click()
    expect(page.locator(".reply").last).to_have_text("Four.")
    assert script.sent == ["Count.", "One, two.", "More."]

    message = page.get_by_label("Message")
    message.fill("A draft")
    button(page, "Edit").last.click()
    expect(message).to_have_value("More.")
    page.keyboard.press("Escape")
    expect(message).to_have_value("A draft")
    button(page, "Edit").first.click()
    exchange(page, script, "Spell.", "A, B.")
    assert page.locator(".user, .reply").all_text_contents() == [*script.sent, "A, B."] == ["Spell.", "A, B."]
    expect(message).to_have_value("A draft")

    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    button(page, "Back to the previous chat").click()
    expect(page.locator(".reply")).to_have_text("A, B.")


def test_a_reload_keeps_the_chat_the_settings_and_the_draft(page, script):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    exchange(page, script, "One", "**Uno**")
    say(page, "Two")
    script.write("Du")
    expect(page.locator(".reply").last).to_have_text("Du")
    page.get_by_label("Message").fill("Three")
    page.reload()
    assert page.locator(".user, .reply").all_text_contents() == ["One", "Uno", "Two", "Du"]
    expect(button(page, "Continue")).to_be_visible()
    page.get_by_label("Message").press("Enter")
    until(lambda: len(script.requests) == 3)
    assert script.sent == ["Be brief.", "One", "**Uno**", "Two", "Du", "Three"]
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]


def test_a_full_storage_keeps_what_it_can_and_says_so(page, script):
    page.evaluate("""() => {  // leaves about 2,000 characters
        sessionStorage.room = "x".repeat(2000);
        for (let size = 1 << 23; size; size >>= 1) try { sessionStorage[size] = "x".repeat(size); } catch {}
        delete sessionStorage.room;
    }""")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": bytes(9000)})
    expect(page.locator("#attached img")).to_have_count(1)
    exchange(page, script, "First", "a" * 1000)
    expect(page.get_by_role("status")).to_contain_text("a reload will lose the images")
    exchange(page, script, "Second", "b" * 1000)
    expect(page.get_by_role("status")).to_contain_text("a reload will lose the older messages")
    assert script.sent[0][0]["type"] == "image_url"
    page.reload()
    expect(page.locator(".user")).to_have_text(["Second"])


def test_the_temperature_takes_a_comma_and_refuses_nonsense(page, script):
    button(page, "Settings").click()
    page.get_by_label("Temperature").press_sequentially("0,7")
    exchange(page, script, "Hello", "Hi.")
    assert script.requests[-1]["temperature"] == 0.7
    for wrong in ("warm", "-1", "1,0.5"):
        page.get_by_label("Temperature").fill(wrong)
        say(page, "Again")
        expect(page.locator("#notice")).to_contain_text("must be a number")
        expect(page.get_by_label("Message")).to_have_value("Again")
    page.get_by_label("Temperature").fill("")
    exchange(page, script, "Again", "Hi.")
    assert ["temperature" in request for request in script.requests] == [True, False]


def test_enter_sends_unless_it_begins_a_line_or_ends_a_composition(page, script):
    message = page.get_by_label("Message")
    message.fill("日本")
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        message.dispatch_event("keydown", {"key": "Enter"} | composing)
    message.press("Shift+Enter")
    message.press_sequentially("b\nc\n")  # the last Enter comes while the reply runs
    until(lambda: script.requests)
    assert script.sent == ["日本\nb"]
    expect(message).to_have_value("c")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped")


def test_a_wrong_key_and_a_stopped_server_get_plain_messages(page, tiny):
    with serving(tiny, api_key="sesame", defaults=forced("Open.")) as peer:
        page.goto(peer.url)
        expect(page.locator("#notice")).to_have_text("Enter the API key above.")
        for wrong in ("barley", "芝麻"):
            page.locator("#notice").evaluate("element => element.replaceChildren()")
            page.get_by_label("API key").fill(wrong)
            page.keyboard.press("Enter")
            expect(page.locator("#notice")).to_have_text("The API key is wrong.")
        say(page, "Hello")
        expect(page.locator("article .error")).to_have_text("The API key is wrong.")
        page.get_by_label("API key").fill("sesame")
        button(page, "Use this key").click()
        expect(page.get_by_label("API key")).to_be_hidden()
        page.reload()
        button(page, "Try again").click()
        expect(page.locator(".reply")).to_have_text("Open.")
        settle(page)
    say(page, "Hello")
    expect(page.locator("article .error").last).to_contain_text("The server cannot be reached")


def test_a_lost_connection_keeps_the_text(page, script):
    script.write("Half a")
    script.hang_up()
    say(page, "Hello")
    expect(page.locator("article .error")).to_have_text("The connection to the server was lost.")
    script.end(" loaf.")
    button(page, "Continue").click()
    expect(page.locator(".reply")).to_have_text("Half a loaf.")
    expect(page.locator("article .error")).to_be_hidden()


def test_the_picker_offers_the_models_that_chat(page, script):
    expect(page.get_by_label("Model")).to_be_hidden()
    script.models = [
        {"id": "embedder", "task": "embed"},
        {"id": "reads", "input_modalities": ["text"]},
        {"id": "sees", "input_modalities": ["text", "image"]},
    ]
    page.reload()
    expect(page.get_by_role("option")).to_have_text(["reads", "sees"])
    expect(button(page, "Image")).to_be_hidden()
    page.get_by_label("Model").select_option("sees")
    page.reload()
    expect(button(page, "Image")).to_be_visible()
    exchange(page, script, "Hello", "Hi.")
    assert script.requests[-1]["model"] == "sees"


def test_a_model_that_loads_on_demand_can_be_picked(page, tiny, tiny_file, family):
    models = {"first": tiny, "embedder": OnDemand(family("bert").path), "second": OnDemand(tiny_file)}
    with serving(models, defaults={"logit_bias": {ord("a"): 100}}) as peer:
        page.goto(peer.url)
        expect(page.get_by_role("option")).to_have_text(["first", "second"])
        page.get_by_label("Model").select_option("second")
        say(page, "Hello")
        expect(page.locator(".note")).to_contain_text("The context is full")  # whose size was unknown before
        expect(button(page, "Image")).to_be_hidden()


def test_an_attached_image_reaches_the_model(page, tmp_path):
    model = Model(write_image_model(tmp_path))
    Image.fromarray(picture(1)).save(photo := tmp_path / "photo.png")
    with serving(model, defaults=forced("A cat.")) as peer:
        page.goto(peer.url)
        with page.expect_file_chooser() as chooser:
            button(page, "Image").click()
        chooser.value.set_files([photo, photo])
        expect(page.locator("#attached img")).to_have_count(2)
        page.get_by_title("Remove this image").first.click()
        say(page, "What?")
        expect(page.locator(".note")).to_contain_text("tokens,")
        page.reload()
        expect(page.locator("img")).to_have_count(1)
        button(page, "Edit").click()
        page.screenshot(path=tmp_path / "editing.png")
        expected = model.generate(question(photo, "What?"), max_tokens=0).usage.prompt_tokens
        assert peer.metric("prompt_tokens_total") == expected

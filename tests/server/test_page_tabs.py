"""Presses, drafts and waits on the page, and what several tabs and users see of each other."""

import re
import threading
import time
from functools import partial

import dspy
import jwt
import pytest
from browsing import button, message, send, unfold, upload
from chat_server import SECRET
from playwright.sync_api import expect

from fleet_rlm import DaytonaSandboxSession
from fleet_rlm.server.conversations import live
from fleet_rlm.testing.scripted import say, use_tool

STORED = "JSON.stringify([sessionStorage, localStorage, document.cookie, document.title, location.href])"


def remove(*names):
    calls = [{"name": "run_command", "args": {"command": f"rm -rf {name}"}} for name in names]
    return {"next_thought": "I will tidy up.", "tool_calls": {"tool_calls": calls}}


def enter(page, server, user="ann", path=""):
    page.goto(f"http://127.0.0.1:{server.port}/#token={server.token(user)}")
    expect(message(page)).to_be_visible()
    if path:
        page.goto(f"http://127.0.0.1:{server.port}/{path}")


def double_click(page, first, then):
    """The second click lands on `then`, however long that takes to be ready."""
    first.click()
    expect(then).to_be_enabled()
    then.hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


def test_a_second_click_or_a_held_key_presses_nothing_new_and_each_no_reads_as_what_it_was(page, visit):
    lm = visit(remove("c", "d", "e"), say("Later."))
    card = page.get_by_role("form", name="Approval needed")
    message(page).fill("Tidy up")
    double_click(page, button(page, "Send"), button(page, "Stop"))
    double_click(page, button(page, "Approve"), card.filter(has_text="rm -rf d").get_by_role("button", name="Approve"))
    page.keyboard.down("Enter")
    button(page, "Approve").focus()
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(page.locator(".tree > summary")).to_contain_text(re.compile(r"Waiting for you, \d+ s"))
    button(page, "Deny").click()
    expect(card).to_contain_text("rm -rf e")
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped.")
    expect(page.locator(".node:has(> summary .tag.tool) .flag")).to_have_text(["Denied", "Stopped"])
    unfold(page, "rm -rf d")
    unfold(page, "rm -rf e")
    expect(page.locator(".tree")).to_contain_text("You denied it, so it was not run.")
    expect(page.locator(".tree")).to_contain_text("The turn was stopped before you replied")
    expect(page.locator(".tree")).not_to_contain_text(re.compile("work around|did not reply|Failed|run_command"))

    message(page).fill("Another thought")
    button(page, "Edit and send again").dblclick()
    expect(message(page)).to_have_value("Tidy up")
    page.keyboard.press("Enter")
    expect(page.locator(".prose").last).to_have_text("Later.")
    expect(message(page)).to_have_value("Another thought")
    assert "The user cancelled this turn" in lm.requests[-1]


def test_an_answer_outlasts_a_reload_and_a_stop_and_can_be_typed_in_the_main_box(page, visit):
    lm = visit(*(use_tool("ask_user", question=f"Which {thing}?") for thing in ("colour", "size", "shape")))
    send(page, "Choose")
    page.get_by_label("Your answer").fill("mauve")
    page.reload()
    expect(page.get_by_label("Your answer")).to_have_value("mauve")
    button(page, "Answer").click()
    expect(page.locator(".approval")).to_contain_text("Which size?")
    send(page, "enormous")
    expect(page.locator(".approval")).to_contain_text("Which shape?")
    expect(message(page)).to_be_empty()
    assert "mauve" in lm.requests[-1] and "enormous" in lm.requests[-1]
    page.get_by_label("Your answer").fill("oblong")
    button(page, "Stop").click()
    expect(message(page)).to_have_value("oblong")


def test_the_heading_says_what_is_awaited(page, visit, monkeypatch):
    monkeypatch.setattr(live, "_Agent", partial(live._Agent, approval_seconds=0.1))
    go_on = threading.Semaphore(0)
    sleep = use_tool("run_python", code="import time; time.sleep(100)")
    script = iter([dspy.LMRateLimitError("Slow down.", retry_after=0), remove("c"), sleep])

    def model(prompt):
        go_on.acquire(timeout=100)
        if isinstance(reply := next(script), Exception):
            raise reply
        return reply

    visit(model).num_retries = 1
    send(page, "Wait")
    for awaited in "Waiting for the model", "Trying the model again", "Waiting for the model", "Running “Run Python”":
        expect(page.locator(".tree > summary")).to_contain_text(re.compile(rf"{awaited}, \d+ s"))
        go_on.release()
    expect(page.locator(".tree .flag")).to_have_text("No reply")


def test_the_model_is_not_blamed_while_files_are_sent(page, visit, monkeypatch):
    go_on, update = threading.Semaphore(0), DaytonaSandboxSession.update_context
    monkeypatch.setattr(DaytonaSandboxSession, "update_context", lambda *a: go_on.acquire(timeout=60) and update(*a))
    visit(say("Seen."), say("Seen."))
    for name in "first.log", "later.log":
        upload(page, name, b"x")
        send(page, "Look")
        expect(page.locator(".tree > summary").last).to_contain_text("Sending the files to the sandbox")
        go_on.release()
        expect(button(page, "Stop")).to_be_hidden()


def test_a_refused_first_message_leaves_no_conversation(page, visit):
    visit()
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("No model")
    page.reload()
    expect(message(page)).to_have_value("Hello")
    expect(page.get_by_role("list", name="Conversations")).to_have_text("None yet.")
    upload(page, "app.log", b"x")
    expect(button(page, "Remove app.log")).to_be_visible()
    send(page, "What failed?")
    expect(page.get_by_role("link", name="What failed?")).to_be_visible()


def test_a_draft_waits_for_its_own_user_and_without_its_password(chat_server, page):
    page.expected += ["401"]
    server = chat_server()

    def sign_in_again(user):
        run_out = jwt.encode({"sub": "ann", "tid": "acme", "exp": time.time() - 600}, SECRET)
        page.evaluate("token => sessionStorage.setItem('token', token)", run_out)
        page.reload()
        page.get_by_label("Link or token").fill(server.token(user))
        page.keyboard.press("Enter")

    enter(page, server)
    message(page).fill("A private thought")
    button(page, "Repo").click()
    for typed in "https://ann:hunter2", "https://hunter2@example.com/a", "https://ann:hunter2/@x@example.com/a":
        page.get_by_label("Repo URL").fill(typed)
        assert "hunter2" not in page.evaluate(STORED)
    sign_in_again("ann")
    expect(message(page)).to_have_value("A private thought")
    expect(page.get_by_label("Repo URL")).to_have_value("https://example.com/a")
    sign_in_again("bob")
    expect(message(page)).to_be_empty()
    assert not re.search(
        "private|example|ann", page.evaluate(STORED).replace(page.evaluate("sessionStorage.token"), "")
    )


def test_a_second_tab_opens_signed_in_and_follows_the_first(chat_server, page):
    server = chat_server(say("One."), remove("c"), say("Two."), say("Three."))
    enter(page, server)
    upload(page, "app.log", b"x")
    send(page, "First")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="First").click(modifiers=["ControlOrMeta"])
    other = opened.value
    expect(other.locator(".prose")).to_have_text("One.")
    assert other.url == page.url
    stranger = page.context.new_page()
    stranger.goto(page.url)
    expect(stranger.get_by_label("Link or token")).to_be_visible()

    send(page, "Second")
    button(other, "Deny").click()
    expect(page.locator(".approval")).to_have_count(0)
    send(other, "Third")
    for tab in page, other:
        expect(tab.locator(".prose")).to_have_text(["One.", "Two.", "Three."])
    button(page, "Remove app.log").click()
    expect(other.locator(".uploads .chip")).to_have_count(0)
    owner = server.chat(page.url.rpartition("/")[2])
    owner.request("PATCH", json={"title": "Renamed"}).raise_for_status()
    expect(other.get_by_role("heading", level=1)).to_have_text("Renamed")
    expect(other.get_by_role("link", name="Renamed")).to_be_visible()
    owner.request("DELETE").raise_for_status()
    expect(other.get_by_role("alert")).to_contain_text("This conversation is gone")
    expect(other.locator(".turn")).to_have_count(0)
    expect(other.get_by_role("list", name="Conversations")).to_have_text("None yet.")
    button(page, "Sign out").click()
    expect(other.get_by_label("Link or token")).to_be_visible()


def test_turns_of_another_process_are_followed_and_put_in_order(chat_server, page):
    here, there = chat_server(say("Four.")), chat_server(say("One."), remove("c"), say("Two."), say("Three."))
    (chat := there.chat()).turn("First")
    enter(page, here, path=f"#c/{chat.session_id}")
    expect(page.locator(".prose")).to_have_text("One.")
    request = chat.park("Second")
    send(page, "Fourth")
    expect(page.get_by_role("alert")).to_contain_text("Another server process")
    expect(page.locator(".approval")).to_be_visible()
    chat.reply(request, approved=False)
    chat.events()
    expect(page.get_by_role("alert")).to_have_count(0)
    chat.turn("Third")
    button(page, "Send").click()
    expect(page.locator(".prose")).to_have_text(["One.", "Two.", "Three.", "Four."])
    assert "The user denied it." in there.lm.requests[2]


def test_only_a_socket_that_watches_hears_of_changes_and_only_of_its_users(chat_server):
    server = chat_server()
    watching, silent, stranger = server.chat(), server.chat(), server.chat(user="bob")
    for chat in watching, stranger:
        chat.socket.send('{"type": "watch"}')
        assert chat.receive("command_result")["command"] == "watch"
    session_id = silent.create().session_id
    assert watching.receive("changed") == {"type": "changed", "session_id": session_id, "deleted": False}
    silent.request("DELETE")
    assert watching.receive("changed") == {"type": "changed", "session_id": session_id, "deleted": True}
    for chat in silent, stranger:
        chat.send("dance")
        assert chat.receive("changed", "error")["type"] == "error"


@pytest.mark.slow
def test_the_model_is_told_that_the_server_stopped(chat_server):
    first = chat_server(remove("c"))
    (chat := first.chat()).park()
    first.stop()
    second = chat_server(say("Back."))
    second.chat(chat.session_id).turn()
    assert "The server stopped before this turn ended" in second.lm.requests[0]
    assert "cancelled" not in second.lm.requests[0]

"""Finding, renaming, paging and exporting conversations in Chromium."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from browsing import button, send, upload
from playwright.sync_api import expect

from fleet_rlm.config.storage import HomeSettings
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.testing import say, use_tool

MARKUP = "</script><img src=/x onerror=alert(1)>"


@pytest.fixture
def database(page, visit):
    """With one real conversation, which is open, for `add_turns` and `add_conversations` to copy."""
    visit(say("Reply 1"))
    send(page, "Question 1")
    expect(button(page, "Copy the reply")).to_be_visible()
    with closing(sqlite3.connect(HomeSettings.load().home / "conversations.db")) as database:
        yield database


def add_turns(database, conversation_id, numbers):
    with database:
        for number in numbers:
            turn_id = f"{conversation_id}-{number}"
            reply = StreamEvent(kind="final", text=f"Reply {number}\n\nMore\n\nStraße", id=f"{turn_id}.1")
            row = turn_id, conversation_id, number, json.dumps(f"Question {number}")
            database.execute("INSERT INTO turns VALUES (?, ?, ?, ?, 'done', '', '2026-01-01 00:00:00')", row)
            database.execute("INSERT INTO events VALUES (?, 1, ?)", [turn_id, reply.model_dump_json()])


def add_conversations(database, count):
    """One a day, from yesterday back."""
    copy = (
        "INSERT INTO conversations SELECT ?, owner, ?, ?3, ?3, revision, manifest, NULL, 0 FROM conversations LIMIT 1"
    )
    with database:
        for days in range(1, count + 1):
            time = (datetime.now() - timedelta(days)).replace(hour=12).astimezone(UTC)
            database.execute(copy, [f"{days:032}", json.dumps(f"Day {days}"), f"{time:%F %T}"])


def test_one_of_500_is_found_renamed_and_deleted_by_keyboard(page, database):
    add_conversations(database, 499)
    add_turns(database, f"{480:032}", [1])
    page.reload()
    entries, press = page.locator(".entry"), page.keyboard.press
    expect(entries).to_have_count(100)
    expect(page.locator("nav li.label")).to_contain_text(["Today", "Yesterday", "Previous 7 days", "20"])
    button(page, "Show older").press("Enter")
    expect(page.get_by_role("link", name="Day 100")).to_be_focused()
    for _ in range(5):  # Three controls and "Show older", however many conversations there are.
        press("Tab")
    expect(page.get_by_role("link", name="Volume")).to_be_focused()

    page.get_by_role("searchbox").fill("day STRASSE")
    expect(entries.locator("a")).to_have_text(["Day 480Reply 1 More Straße"])
    for key in "ArrowDown", "Tab", "Enter", "x", "Escape", "Tab", "Enter":
        press(key)
    expect(page.get_by_role("textbox", name="Title")).to_have_value("Day 480")
    page.keyboard.insert_text(f"Day {MARKUP}")
    press("Enter")
    expect(entries.locator("a")).to_contain_text([MARKUP])
    press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Day {MARKUP}")
    button(page, f"Delete Day {MARKUP}").press("Enter")
    expect(page.get_by_role("list", name="Conversations")).to_have_text("Nothing found.")


def test_a_long_conversation_comes_in_pages_with_no_gap(page, database):
    def questions(first, last):
        return [f"RequestQuestion {number}" for number in range(first, last + 1)]

    [(conversation_id,)] = database.execute("SELECT id FROM conversations")
    add_turns(database, conversation_id, range(2, 46))
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator(".request")).to_have_text(questions(26, 45))
    expect(page.get_by_text("Reply 45")).to_be_in_viewport()
    for first in 26, 6:
        (earlier := page.get_by_role("button", name="Show earlier")).focus()
        top = (request := page.get_by_text(f"Question {first}").last).bounding_box()["y"]
        earlier.press("Enter")
        expect(page.locator(".prose p", has_text="Reply")).to_have_count(min(45, 66 - first))
        assert request.bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(page.locator(".request")).to_have_text(questions(1, 45))
    expect(earlier).to_be_hidden()


def test_a_conversation_is_exported_with_each_turns_files(page, visit, tmp_path):
    def write(text):
        return use_tool("run_python", code=f"open(ARTIFACTS_PATH + '/a.txt', 'w').write('{text}')")

    visit(write("one"), say("It is **full**: app.log:1"), write("two"), say("Done"))
    upload(page, "app.log", b"disk full\n")
    for count, text in enumerate([MARKUP, "Second"], 1):
        send(page, text)
        expect(button(page, "Copy the reply")).to_have_count(count)
    page.locator(".entry").hover()
    with page.expect_download() as download:
        button(page, f"Export {MARKUP}").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    assert path.name == "script-img-src-x-onerror-alert-1.html"
    page.goto(path.as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.locator(".prose")).to_contain_text(["It is full", "Done"])
    button(page, "app.log:1").click()
    expect(page.locator("mark:visible")).to_have_text("disk full")
    for index, text in enumerate(["one", "two"]):
        with page.expect_download() as download:
            button(page, "Download a.txt").nth(index).click()
        assert download.value.path().read_text() == text

"""Files and folders on the page: their names, their way to the server, and their limits."""

import pytest
from browsing import button, message, send, upload
from playwright.sync_api import expect

from fleet_rlm.testing import say, use_tool

pytestmark = pytest.mark.slow

SPACED = "at 9.41\u202fAM\xa0\u3000.log"


def chips(page):
    return page.locator(".uploads .chip")


def drop(page, path, x, y):
    """As the system does. An event that a script makes cannot hold a folder."""
    browser, data = page.context.new_cdp_session(page), {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in "dragEnter", "dragOver", "drop":
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": x, "y": y, "data": data})


def test_files_of_one_name_and_with_any_space_are_all_kept_and_cited(page, visit):
    visit(say(f'app.log:1 "from a", app-2.log:1 "from b" and {SPACED}:1 "from c"'))
    for name, content in ("app.log", b"from a\n"), ("app.log", b"from b\n"), (SPACED, b"from c\n"):
        upload(page, name, content)
    expect(button(page, "Remove app-2.log")).to_be_visible()
    expect(chips(page)).to_have_count(3)
    send(page, "Compare")
    expect(page.locator(".prose .cite")).to_have_count(3)
    expect(page.locator(".cite.bad")).to_have_count(0)


def test_a_folder_is_dropped_on_any_screen_or_picked(page, visit, tmp_path):
    files = {"a/app.log": "one", "b/app.log": "two", ".env": "KEY=1", ".gitignore": "*.o", "x.o": "", ".git/HEAD": ""}
    for name, text in files.items():
        (path := tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    lm = visit(use_tool("search_files", pattern="two"), say('logs-2/b/app.log:1 "two"'))
    page.get_by_role("link", name="Settings").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Settings")
    drop(page, tmp_path / "logs", 100, 300)
    expect(chips(page)).to_have_text(["logs3 files, 9 B"])
    for name in ".env", ".git", "x.o":
        expect(page.locator(".upload-notes")).to_contain_text(name)

    with page.expect_file_chooser() as chooser:
        button(page, "Folder").press("Enter")
    chooser.value.set_files(tmp_path / "logs")
    expect(page.locator(".upload-notes")).to_contain_text("the new logs is called logs-2")
    button(page, "Remove logs").click()
    expect(chips(page)).to_have_text(["logs-23 files, 9 B"])
    send(page, "Search")
    expect(page.locator(".prose .cite")).to_have_count(1)
    expect(page.locator(".cite.bad")).to_have_count(0)
    assert "b/app.log" in lm.requests[1]
    page.reload()
    expect(chips(page)).to_have_text(["logs-23 files, 9 B"])


def test_a_message_waits_for_its_files_through_other_screens(page, visit):
    lm, held = visit(say("Seen."), max_upload_bytes=2000), []
    expect(page.locator(".welcome")).to_contain_text("A file or folder may have 2 kB")
    page.expected += ["413"]
    page.route("**/uploads/*?folder=*", lambda route: held.append(route))
    upload(page, "big.log", b"x" * 2001)
    expect(page.get_by_role("alert")).to_have_text("big.log was not uploaded. An upload may have 2 kB at most.")
    assert not held

    with page.expect_request("**/uploads/wrong.log?*"):
        upload(page, "wrong.log", b"x")
    send(page, "Look")
    button(page, "Cancel the upload of wrong.log").press("Enter")
    expect(page.locator(".upload-notes")).to_have_text("Your message was not sent, as a file is missing.")
    expect(message(page)).to_be_focused()

    with page.expect_request("**/uploads/slow.log?*"):
        upload(page, "slow.log", b"x")
    page.get_by_role("link", name="New conversation").first.click()
    expect(chips(page)).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("progressbar", name="Uploading slow.log")).to_be_visible()
    send(page, "Look")
    expect(page.locator(".upload-notes")).to_contain_text("will be sent when the upload has finished")
    held[-1].continue_()
    expect(page.locator(".prose")).to_have_text("Seen.")
    assert "Context: slow.log\n" in lm.requests[0]

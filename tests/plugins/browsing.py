"""The page in Chromium, served by the real server, and what a user does on it."""

import re
import shutil
from contextlib import ExitStack

import pytest
from chat_server import serving
from playwright.sync_api import expect, sync_playwright

from fleet_rlm.server import ServerRuntimeConfig
from fleet_rlm.testing.scripted import ScriptedLM

TOKEN = "the-token"
# The shell draws no toolbar for each window, which halves what a test costs.
BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(unavailable):
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        unavailable("needs Chromium on PATH: apt install chromium-headless-shell")
    with sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=path))
        launched.close()


@pytest.fixture
def page(browser):
    """It fails the test on any console error, which a CSP violation is, unless that is in `page.expected`."""
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.expected = []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda box: box.accept() if box.type == "confirm" else problems.append(box.message))
        own = re.compile(r"http://127\.0\.0\.1:|file:|blob:|data:")
        context.on("request", lambda request: own.match(request.url) or problems.append(request.url))
        yield page
    assert not [problem for problem in problems if not any(text in problem for text in page.expected)]


@pytest.fixture
def visit(page):
    """Serve a model with these replies, and open the link that a server prints."""

    def visit(*replies, token=TOKEN, **options):
        lm = ScriptedLM(replies[0] if callable(replies[0]) else replies) if replies else None
        visit.port = visit.servers.enter_context(serving(ServerRuntimeConfig(token=TOKEN, lm=lm, **options))).port
        page.goto(f"http://127.0.0.1:{visit.port}/#token={token}")
        return lm

    with ExitStack() as visit.servers:
        yield visit
        page.close()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def message(page):
    return page.get_by_role("textbox", name="Message")


def send(page, text):
    expect(button(page, "Send")).to_be_visible()
    message(page).fill(text)
    message(page).press("Enter")


def upload(page, name, content):
    with page.expect_file_chooser() as chooser:
        button(page, "Files").click()
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})


def unfold(page, text):
    """The last node with this text, or of the tool with this name."""
    of_tool = page.locator(".tree summary", has=page.get_by_title(text, exact=True))
    page.locator(".tree summary", has_text=text).or_(of_tool).last.click()

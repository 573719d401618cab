"""Settings, the repo and the volume on the page, and the words that it has for inner names."""

import os
import re
import subprocess
from pathlib import Path

from browsing import button, send
from playwright.sync_api import expect

from fleet_rlm import Budget
from fleet_rlm.server.settings_file import WRITABLE
from fleet_rlm.testing.scripted import ScriptedServer, say, use_tool

SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="90" height="40" onload="alert(1)"><circle r="40"/></svg>'


def go(page, name):
    page.get_by_role("link", name=name).first.click()


def commit(repo, text):
    (repo / "version.txt").write_text(text)
    git = ["git", "-C", repo, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", text]:
        subprocess.run([*git, *command], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:8]


def test_settings_say_where_they_are_and_claim_only_what_was_tested(page, visit, env_file):
    page.expected += ["400"]
    visit()
    go(page, "Settings")
    saved_file = Path(os.environ["FLEET_RLM_HOME"], ".env.settings")
    with ScriptedServer(lambda prompt: say("Hi.")) as model:
        for name, value in model.environment.items():
            page.locator(f"#{name}").fill(value)
        page.get_by_text("More settings").click()
        page.locator("#DSPY_LM_MAX_TOKENS").fill("8k")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text(
            "Bad “Longest reply, in tokens”: expected a whole number, such as 8,000"
        )
        page.locator("#DSPY_LM_MAX_TOKENS").fill("8,000")
        page.locator("#DSPY_LM_CACHE").select_option(label="Yes")

        page.go_back()
        expect(page.locator(".welcome")).to_contain_text("are not saved yet")
        page.go_forward()
        expect(page.locator("#DSPY_LM_MAX_TOKENS")).to_have_value("8,000")
        button(page, "Save").press("Enter")
        expect(page.get_by_text(f"Saved in {saved_file}.")).to_be_visible()
        assert model.url in saved_file.read_text() and not env_file.read_text()
        assert re.search(r"DSPY_LM_CACHE=.?True", saved_file.read_text())

        button(page, "Test the model").click()
        expect(page.get_by_text("Works, in")).to_be_visible()
        page.locator("#DSPY_LM_MODEL").fill("openai/another")
        expect(page.get_by_text("Works, in")).to_have_count(0)
        button(page, "Discard").click()

    button(page, "Test the model").click()
    expect(page.get_by_role("alert")).to_contain_text("Check the network, and “Address”")
    page.go_back()
    expect(page.locator(".welcome")).to_contain_text("cannot be reached")
    expect(page.locator(".welcome")).not_to_contain_text("Ready")

    env_file.write_text("DSPY_LM_MODEL=openai/theirs")
    page.reload()
    expect(page.locator(".welcome")).to_contain_text("Ready · openai/theirs")
    go(page, "Settings")
    expect(page.get_by_text(f"Set in {env_file}, which overrides")).to_be_visible()
    page.get_by_text("Tier and packages").press("Enter")
    expect(page.locator(".equipment")).to_contain_text(re.compile(r"(tier|macOS).*packages.*pydantic"))


def test_a_repo_is_offered_shows_its_commit_is_refreshed_and_is_cleared(page, visit, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    first = commit(repo, "one")
    edit = use_tool("run_python", code="kept = 42; open('mine.txt', 'w').write('edit')")
    look = use_tool("run_python", code="print(open('version.txt').read(), open('mine.txt').read(), kept)")
    lm = visit(edit, say("First."), look, say("Second."), say("Third."), roots=[repo])
    button(page, "Repo").click()
    expect(page.locator("div.repo")).to_contain_text(
        f"must be in {repo}. For another, start the server with --root DIR"
    )
    url = page.get_by_label("Repo URL or path")
    url.fill(str(repo))
    page.get_by_label("Branch, tag or commit").fill("HEAD")
    send(page, "Edit")
    expect(page.locator(".prose")).to_have_text("First.")
    expect(page.locator("div.repo")).to_contain_text(f"At commit {first}")

    second = commit(repo, "two")
    button(page, "Refresh").press("Enter")
    expect(page.locator("div.repo")).to_contain_text(f"At commit {second}")
    page.reload()
    expect(page.locator("div.repo")).to_contain_text(f"At commit {second}")
    send(page, "Look")
    expect(page.locator(".prose").last).to_have_text("Second.")
    assert "two edit 42" in lm.requests[-1]

    url.fill("")
    send(page, "Without it")
    expect(page.locator(".prose").last).to_have_text("Third.")
    expect(button(page, "Refresh")).to_be_hidden()


def test_the_volume_shows_a_picture_inertly_downloads_it_and_deletes(page, visit):
    visit(use_tool("write_memory", path="plot.svg", content=SVG), say("Kept."))
    send(page, "Remember")
    expect(page.locator(".approval h3")).to_have_text("Write to its memory?")
    button(page, "Approve").click()
    expect(page.locator(".prose")).to_have_text("Kept.")
    go(page, "Volume")
    for name in "memory", "plot.svg":
        page.locator(".volume summary", has_text=name).click()
    expect(page.locator(".volume img")).to_have_js_property("naturalWidth", 90)
    with page.expect_download() as download:
        button(page, "Download plot.svg").click()
    assert download.value.path().read_text() == SVG
    button(page, "Delete memory/plot.svg").press("Enter")
    expect(page.locator(".volume img")).to_have_count(0)
    page.reload()
    page.locator(".volume summary", has_text="memory").click()
    expect(page.locator(".volume")).to_contain_text("Nothing is here.")


def test_a_volumes_file_is_an_attachment_and_only_its_owners(api, login, monkeypatch):
    monkeypatch.setattr("fleet_rlm.server.routes.volume._PIECE_BYTES", 5)
    client, route = api(shared=True), "runtime/volume/{}?path={}".format
    sent = client.get(route("download", "meta/format.json"))
    assert sent.json()["version"] == 1 and sent.headers["Content-Type"] == "application/octet-stream"
    assert sent.headers["Content-Disposition"].startswith("attachment")
    assert client.get(route("download", "meta")).status_code == 400
    assert client.delete(route("file", "meta")).status_code == 400
    assert client.delete(route("file", ".&recursive=true")).status_code == 400
    assert client.delete(route("file", "meta&recursive=true"), headers=login("bob")).status_code == 204
    assert client.get(route("download", "meta/format.json"), headers=login("bob")).status_code == 404
    assert client.get(route("download", "meta/format.json")).status_code == 200


def test_limits_and_tools_are_told_in_words(page, visit):
    visit(lambda prompt: use_tool("run_command", command="true"), budget=Budget(max_calls=3))
    send(page, "Go on for ever")
    expect(page.locator(".notices")).to_contain_text("It has reached its limit of 3 model calls.")
    expect(page.locator(".prose")).to_contain_text("I had to stop before I had a reply.")
    expect(page.locator(".prose")).not_to_contain_text(re.compile("max_calls|run_command"))
    expect(page.locator(".tag.tool").first).to_have_text("Run a command")
    reworded = "async (text) => (await import(new URL('run/words.js', document.scripts[0].src))).inPlainWords(text)"
    for said in "Stopped by max_iters.", "Stopped by context_window.", "It is late (Limits.outage_seconds)", *WRITABLE:
        assert "_" not in page.evaluate(reworded, said)

"""What a turn gives back, in Chromium: citations, changes, files and figures."""

from pathlib import Path

from browsing import button, send, upload
from playwright.sync_api import expect

from fleet_rlm.testing.scripted import say, use_tool

MAKE = (
    "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2])\n"
    "with open(f'{ARTIFACTS_PATH}/table.csv', 'w') as file: file.write(WHO)\n"
)


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).last.click()
    return Path(download.value.path()).read_bytes()


def test_each_citation_opens_its_own_lines_also_in_the_export(page, visit, tmp_path):
    visit(say("🎉 See web app.log:5, and `app.log:7, 9 and 400`."))
    for name in "web app.log", "app.log":
        upload(page, name, "".join(f"{name} {number}\n" for number in range(1, 11)).encode())
    send(page, "Where?")

    def check():
        expect(page.locator(".cite")).to_have_text(["web app.log:5", "app.log:7", "9", "400"])
        for name in "web app.log:5", "9", "400, not verified":
            button(page, name).click()
        expect(page.locator("mark:visible")).to_have_text(["web app.log 5", "app.log 9"])
        expect(page.get_by_text("The file ends at line 10")).to_be_visible()

    check()
    session = page.url.rpartition("/")[2]
    address = f"http://127.0.0.1:{visit.port}/api/v1/sessions/{session}/export"
    exported = page.request.get(address, headers={"Authorization": "Bearer the-token"}).body()
    (tmp_path / "export.html").write_bytes(exported)
    page.goto((tmp_path / "export.html").as_uri())
    check()


def test_changes_are_read_downloaded_and_applied_only_as_the_user_says(page, visit, repo, git):
    page.expected += ["409"]
    code = "open('version.txt', 'w').write('<b>three'); open('logo.bin', 'wb').write(b'\\0'); os.remove('run.sh')"
    visit(use_tool("run_python", code=f"import os; {code}"), say("Done."), roots=[repo])
    button(page, "Repo").click()
    page.locator(".repo input").first.fill(str(repo))
    send(page, "Edit")
    expect(page.locator(".prose")).to_have_text("Done.")
    page.reload()
    button(page, "Changes 3 files, not applied").press("Enter")
    view = page.get_by_role("dialog", name="Changes")
    expect(view.locator(".flag")).to_have_text(["New", "Deleted", "Changed"])
    expect(view.locator("ins")).to_have_text("+<b>three")
    expect(view).to_contain_text("This is a binary file")
    assert b"GIT binary patch" in downloaded(page, "Download patch")

    (repo / "version.txt").write_text("mine")
    button(page, "Apply").click()
    expect(view.get_by_role("group", name="Conflicts").locator("ins")).to_have_text("+mine")
    assert git(repo, "status", "--porcelain").split() == ["M", "version.txt"]
    button(page, "Apply, keeping mine").click()
    expect(view).to_contain_text("No changes are waiting.")
    assert git(repo, "status", "--porcelain").split() == ["D", "run.sh", "M", "version.txt", "??", "logo.bin"]
    assert (repo / "version.txt").read_text() == "mine"
    page.keyboard.press("Escape")
    expect(page.locator(".unapplied > button")).to_be_hidden()


def test_files_and_figures_come_from_every_mode_and_from_children(page, visit):
    def step(code):
        return {"plan": "Make them.", "code": code}

    script = {
        "auto": [use_tool("run_python", code=f"WHO = 'auto'\n{MAKE}"), say("Made.")],
        "tools_only": [use_tool("run_python", code=f"WHO = 'tools_only'\n{MAKE}"), say("Made.")],
        "rlm_only": [step(f"WHO = 'rlm_only'\n{MAKE}SUBMIT('Made.')")],
        "child": [use_tool("rlm_query", prompt="Make"), step(f"WHO = 'child'\n{MAKE}SUBMIT('Ok.')"), say("Made.")],
    }
    visit(*(reply for replies in script.values() for reply in replies))
    for index, who in enumerate(script):
        page.locator(".tools select").select_option(who.replace("child", "auto"))
        send(page, who)
        turn = page.locator(".turn").nth(index)
        expect(turn.locator(".prose")).to_have_text("Made.")
        expect(turn.locator(".file img")).not_to_have_js_property("naturalWidth", 0)
        expect(turn.locator(".file")).to_have_count(2)
        assert downloaded(page, "Download table.csv") == who.encode()


def test_a_reply_stays_in_sight_above_its_many_sources(page, visit):
    visit(say(" ".join(f"app.log:{number}" for number in range(1, 31))))
    upload(page, "app.log", b"line\n" * 30)
    send(page, "Where?")
    expect(page.locator(".cite")).to_have_count(30)
    expect(page.locator(".request")).not_to_be_in_viewport()
    expect(page.locator(".prose")).to_be_in_viewport(ratio=1)

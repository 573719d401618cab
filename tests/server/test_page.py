"""The page in Chromium, against the real server and sandbox. Only the model is scripted."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from browsing import TOKEN, button, message, send, unfold, upload
from chat_server import serving
from playwright.sync_api import expect

from fleet_rlm.observability.mlflow_feedback import feedback_rows
from fleet_rlm.runs import runlog
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.server import ServerRuntimeConfig
from fleet_rlm.testing import scripted
from fleet_rlm.testing.scripted import ScriptedLM, ScriptedServer, say, use_tool

LOG = b"start\nall is well\nERROR disk full\nstop\n"
PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2])\nprint('drawn', 6 * 7)"
MARKUP = "</script><img src=/x onerror=alert(1)><b>plain</b>"
SLEEP = "import time\nprint('began', 1 + 1, flush=True)\ntime.sleep(100)"
RECORD_SOCKETS = (
    "window.WebSocket = class extends WebSocket { constructor(...given) { super(...given); window.latest = this } }"
)


def export(page, tmp_path, start=("-m", "fleet_rlm")):
    # In this process the command would silence DSPy's log for every later test.
    html = subprocess.check_output([sys.executable, *start, "runs", "show", "--html"])
    (path := tmp_path / "run.html").write_bytes(html)
    page.goto(path.as_uri())


def test_citations_show_three_states(page, visit):
    visit(say('Full: app.log:3 "disk full", after app.log:2. Not app.log:1 "disk full".'))
    upload(page, "app.log", LOG)
    send(page, "What failed?")
    expect(page.locator(".source .flag")).to_have_text(["Quote found", "Line exists", "Wrong quote"])
    button(page, "app.log:1, wrong quote").click()
    expect(page.get_by_text("The words are at app.log:3")).to_be_visible()


def test_a_turn_with_a_plot_and_citations_is_the_same_live_saved_and_exported(page, visit, tmp_path):
    visit(use_tool("run_python", code=PLOT), say("The disk was **full**: `app.log:3`. See also app.log:99."))
    upload(page, "app.log", LOG)
    send(page, "What failed?")

    def check():
        expect(page.locator(".prose strong")).to_have_text("full")
        expect(page.locator(".tree > summary")).to_contain_text(re.compile(r"2 steps.* s · .* tokens"))
        expect(page.get_by_role("img", name="figure-1.png")).not_to_have_js_property("naturalWidth", 0)
        unfold(page, "run_python")
        expect(page.locator(".block pre")).to_contain_text([PLOT, "drawn 42"])
        button(page, "app.log:3").press("Enter")
        expect(page.locator("mark:visible")).to_have_text("ERROR disk full")
        expect(page.locator("mark")).to_have_attribute("data-number", "3")
        button(page, "app.log:99, not verified").click()
        expect(page.get_by_text("The file ends at line 4")).to_be_visible()
        with page.expect_download() as download:
            button(page, "Download figure-1.png").click()
        assert Path(download.value.path()).read_bytes().startswith(b"\x89PNG")

    expect(page.locator(".sources")).to_be_visible()
    check()
    assert TOKEN not in page.url
    expect(message(page)).to_be_empty()
    page.reload()
    check()
    export(page, tmp_path)
    check()


def test_child_rlms_hang_under_the_call_that_made_them(page, visit):
    script = iter([use_tool("rlm_query_batched", prompts=["north", "south"]), say("Both answered.")])
    child = {"plan": "Shout it.", "code": "SUBMIT(answer=prompt.upper())"}
    visit(lambda prompt: next(script) if "core_memory" in prompt else child)
    send(page, "Ask two")
    expect(page.locator(".tree > summary")).to_contain_text("4 steps · 2 child RLMs")
    expect(button(page, "Send")).to_be_visible()
    unfold(page, "rlm_query_batched")
    unfold(page, "Child RLMsouth")
    unfold(page, "Shout it.")
    expect(page.locator(".node .node .node .node .block pre:visible")).to_have_text([child["code"], "SOUTH"])


def test_a_reply_is_markdown_while_it_streams_and_after_a_reload(page, visit, monkeypatch):
    go_on, events = threading.Event(), scripted._events

    def pausing(response):
        for event in events(response):
            if "pause" in str(getattr(event, "delta", "")):
                go_on.wait(100)
            yield event

    monkeypatch.setattr(scripted, "_events", pausing)
    visit(say("One **two** three four pause five."))
    send(page, "Speak")
    for step in page.reload, go_on.set:
        expect(page.locator(".prose")).to_have_text(re.compile(r"^One two three( four)?\s*$"))
        step()
    expect(page.locator(".prose")).to_have_text("One two three four pause five.")


def test_an_approval_shows_the_whole_action_and_is_obeyed(page, visit):
    command = f"rm -r gone; echo {'long ' * 6000}\u202eend"
    lm = visit(
        use_tool("run_command", command=command),
        use_tool("run_command", command="rm -rf gone; expr 6 '*' 70"),
        use_tool("ask_user", question="Which colour?"),
        say("Done."),
    )
    send(page, "Clean up")
    card = page.get_by_role("form", name="Approval needed")
    expect(card.locator("pre")).to_have_text(command.replace("\u202e", r"\u{202e}"))
    card.get_by_role("textbox").fill("too long")
    card.get_by_role("textbox").press("Enter")
    button(page, "Deny").click()
    expect(card).to_contain_text("expr")
    page.reload()
    expect(card).to_be_focused()
    button(page, "Approve").click()
    page.get_by_label("Your answer").fill("mauve")
    page.keyboard.press("Enter")
    expect(page.locator(".prose")).to_have_text("Done.")
    expect(page.locator(".approval")).to_have_count(0)
    assert "not approved, so it was not run. Do not work around that. too long" in lm.requests[1]
    assert "420" in lm.requests[2]
    assert "mauve" in lm.requests[3]


def test_a_cancelled_turn_says_so_and_can_be_sent_again(page, visit):
    visit(use_tool("run_python", code=SLEEP), say("Quick this time."))
    send(page, "Take long")
    expect(page.get_by_text("began 2")).to_be_visible()
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped.")
    expect(page.locator(".turn .spinner")).to_have_count(0)
    button(page, "Edit and send again").click()
    page.keyboard.press("Enter")
    expect(page.locator(".prose").last).to_have_text("Quick this time.")
    expect(page.locator(".request")).to_contain_text(["Take long"] * 2)


@pytest.mark.parametrize("mishap", ["reload", "lost connection", "other screen"])
def test_nothing_is_lost_or_doubled_in_mid_turn(page, visit, mishap):
    code = "import time\nfor n in range(150):\n    print(n, flush=True)\n    time.sleep(0.02)"
    page.add_init_script(RECORD_SOCKETS)
    visit(use_tool("run_python", code=code), use_tool("ask_user", question="Go on?"), say("Counted."))
    send(page, "Count")
    expect(page.locator(".block.plain pre").first).to_contain_text("3")
    message(page).fill("half a thought")
    if mishap == "reload":
        page.reload()
    elif mishap == "lost connection":
        page.evaluate("latest.close()")
    else:
        page.get_by_role("link", name="New conversation").click()
        expect(page.locator(".turn")).to_have_count(0)
        page.go_back()
    button(page, "Skip").click()
    expect(page.locator(".prose")).to_have_text("Counted.")
    expect(page.locator(".tree > summary")).to_contain_text("3 steps")
    unfold(page, "run_python")
    expect(page.locator(".block.plain pre").first).to_have_text(" ".join(map(str, range(150))))
    expect(message(page)).to_have_value("half a thought")


def test_a_turn_that_the_server_did_not_finish_is_shown_as_cut_short(page, visit):
    page.expected += ["ERR_CONNECTION", "WebSocket connection"]
    visit(use_tool("run_python", code=SLEEP))
    send(page, "Take long")
    expect(page.get_by_text("began 2")).to_be_visible()
    visit.servers.close()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    expect(page.locator(".tree > summary")).to_contain_text("Waiting for the server")
    visit.servers.enter_context(serving(ServerRuntimeConfig(token=TOKEN, lm=ScriptedLM([say("Back.")])), visit.port))
    expect(page.locator(".ending")).to_contain_text("Cut short")
    send(page, "Hello?")
    expect(page.locator(".prose").last).to_have_text("Back.")


def test_markup_from_anyone_stays_text(page, visit, tmp_path, closed_url):
    reply = f"{MARKUP} ![spy]({closed_url}/x.png) [a](javascript:alert(1)) [b](/health) [c]({closed_url})"
    visit(use_tool("run_python", code=f"print({MARKUP!r})"), say(f"{reply} a.txt:1\n\n| n |\n|--:|\n| 1 |"))
    upload(page, "a.txt", MARKUP.encode())
    send(page, MARKUP)

    def check():
        button(page, "a.txt:1").click()
        unfold(page, "run_python")
        for place in ".request", ".prose", ".block.plain", "mark":
            expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator("b, main img")).to_have_count(0)
        expect(page.locator(".prose a[href]")).to_have_text(["c"])
        expect(page.get_by_role("cell", name="1")).to_have_css("text-align", "right")

    check()
    export(page, tmp_path)
    check()


def test_the_policy_stops_markup_that_got_past_the_page(page, visit):
    page.expected += ["TrustedHTML"]
    visit()
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_uploads_can_be_dropped_removed_and_refused(page, visit):
    page.expected += ["413"]
    lm = visit(say("Seen."), max_upload_bytes=100)
    drop = "() => { const data = new DataTransfer(); data.items.add(new File(['x'], 'a #1?.txt')); return data }"
    page.dispatch_event(".conversation", "drop", {"dataTransfer": page.evaluate_handle(drop)})
    upload(page, "wrong.txt", b"y")
    button(page, "Remove wrong.txt").click()
    upload(page, "big.txt", b"z" * 101)
    expect(page.get_by_role("alert")).to_contain_text("big.txt was not uploaded")
    expect(page.locator(".uploads .chip")).to_have_text(["a #1?.txt1 B"])
    send(page, "Look")
    expect(page.locator(".prose")).to_have_text("Seen.")
    assert "a #1?.txt" in lm.requests[0]
    assert "wrong.txt" not in lm.requests[0]


def test_the_repo_and_the_mode_reach_the_turn(page, visit, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    (repo / "notes.txt").write_text("from the repo\n")
    for words in "init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm first":
        subprocess.run(["git", *words.split()], cwd=repo, check=True)
    visit({"plan": "Read.", "code": "SUBMIT(answer=open('notes.txt').read())"}, roots=[repo])
    button(page, "Repo").click()
    page.keyboard.type(str(tmp_path))
    page.get_by_label("Mode").select_option("RLM only")
    send(page, "Read the notes")
    expect(page.get_by_role("alert")).to_contain_text("is not offered")
    expect(message(page)).to_have_value("Read the notes")
    page.get_by_label("Repo URL").fill(str(repo))
    button(page, "Send").click()
    expect(page.locator(".prose")).to_have_text("from the repo")


def test_the_first_screen_leads_to_settings_that_make_it_work(page, visit):
    visit()
    expect(page.locator(".welcome")).to_contain_text("Set “Model”")
    send(page, "Hello")
    page.get_by_role("alert").get_by_role("link", name="Open Settings").click()
    with ScriptedServer(lambda prompt: say("Hi.")) as model:
        for name, value in (model.environment | {"DSPY_LLM_API_KEY": "hidden-key"}).items():
            page.locator(f"#{name}").fill(value)
        button(page, "Save").click()
        expect(page.get_by_text("Saved in")).to_be_visible()
        expect(page.locator("#DSPY_LLM_API_KEY")).to_be_empty()
        assert "hidden-key" in Path(os.environ["FLEET_RLM_HOME"], ".env.settings").read_text()
        button(page, "Test the model").click()
        expect(page.get_by_text("Works, in")).to_be_visible()
        page.go_back()
        expect(message(page)).to_have_value("Hello")
        button(page, "Send").click()
        expect(page.locator(".prose")).to_have_text("Hi.")


def test_the_volume_shows_what_the_agent_kept(page, visit):
    visit(use_tool("write_memory", path="notes.md", content=MARKUP), say("Kept."))
    send(page, "Remember")
    button(page, "Approve").click()
    expect(page.locator(".prose")).to_have_text("Kept.")
    page.get_by_role("link", name="Volume").click()
    for name in "memory", "notes.md":
        page.locator(".volume summary", has_text=name).click()
    expect(page.locator(".volume pre")).to_have_text(MARKUP)
    expect(page.locator(".volume p.note")).to_have_count(0)


@pytest.mark.parametrize("token", ["", "wrong", "%E2%82%AC"])
def test_a_missing_or_bad_token_is_asked_for(page, visit, token):
    page.expected += ["401"]
    visit(token=token)
    expect(page.get_by_label("Link or token")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(int(bool(token)))
    page.get_by_label("Link or token").fill(f"http://localhost/#token={TOKEN}")
    page.keyboard.press("Enter")
    expect(message(page)).to_be_focused()


def test_at_phone_width_nothing_overflows_and_the_menu_deletes_a_conversation(page, visit):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(say(f"{'word' * 100}\n\n```\n{'code ' * 100}\n```"))
    send(page, "First")
    expect(page.locator(".prose pre")).to_be_visible()
    assert page.locator(".scroller").first.evaluate("element => element.scrollWidth") <= 360
    button(page, "Menu").click()
    button(page, "Delete First").focus()
    page.keyboard.press("Enter")
    expect(page.get_by_role("list", name="Conversations")).to_have_text("None yet.")
    expect(page.locator(".turn")).to_have_count(0)


def test_an_export_shows_cost_and_keeps_a_childs_warning_with_the_child(page, tmp_path):
    log, ended = runlog.RunLog(runlog.default_folder(), "run"), {"code": "ended", "usage": {"cost": 0.0123}}
    for event in (
        StreamEvent(kind="rlm_executing", id="child", payload={"depth": 1}),
        StreamEvent(kind="warning", text="The child stopped.", parent_id="child", payload={"code": "stopped"}),
        StreamEvent(kind="status", parent_id="child", payload=ended),
        StreamEvent(kind="warning", text="The run stopped.", payload={"code": "stopped"}),
    ):
        log.write(event.model_dump(mode="json"))
    no_extra = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'sqlalchemy', 'uvicorn', 'jwt']))"
    export(page, tmp_path, start=("-c", f"{no_extra}; from fleet_rlm.cli import main; main()"))
    expect(page.locator(".notices")).to_have_text("The run stopped.")
    unfold(page, "$0.0123")
    expect(page.locator(".tree .note")).to_have_text("The child stopped.")


def test_a_huge_unfinished_run_draws_only_what_is_open(page, tmp_path):
    log = runlog.RunLog(runlog.default_folder(), "huge")
    events = [StreamEvent(kind="reasoning_step", id="step", payload={"step": 1})]
    for n in map(str, range(3000)):
        events.append(StreamEvent(kind="tool_call", text=f"call_{n}", id=n, parent_id="step"))
        events.append(StreamEvent(kind="tool_result", parent_id=n, payload={"code": "ended", "result": n}))
    (tmp_path / "private").write_text("not the run's")
    log.artifacts.mkdir(parents=True)
    stray = {"code": "artifact", "name": str(tmp_path / "private"), "size_bytes": 13}
    for event in *events, StreamEvent(kind="status", payload=stray):
        log.write(event.model_dump(mode="json"))
    export(page, tmp_path)
    expect(page.locator(".ending")).to_contain_text("Cut short")
    expect(page.locator(".tag.tool")).to_have_count(100)
    expect(page.locator(".block")).to_have_count(0)
    button(page, "Show more (2,900 left)").click()
    expect(page.locator(".tag.tool")).to_have_count(600)
    page.get_by_role("button", name="Download").click()
    expect(page.locator(".file")).to_contain_text("Not included")


def test_thumbs_land_on_the_trace_and_need_mlflow(traced, page, visit, monkeypatch):
    visit(say("It is 41."))
    send(page, "What is it?")
    button(page, "Bad reply").click()
    expect(button(page, "Bad reply")).to_have_attribute("aria-pressed", "true", timeout=90_000)
    page.get_by_label("The right answer").fill("42")
    with page.expect_response("**/traces/feedback"):
        button(page, "Save feedback").click()
    assert [(row["question"], row["expected"]) for row in feedback_rows()] == [("What is it?", "42")]

    monkeypatch.setenv("MLFLOW_ENABLED", "0")
    with page.expect_response("**/traces/status"):
        page.reload()
    expect(page.locator(".prose")).to_have_text("It is 41.")
    expect(button(page, "Bad reply")).to_have_count(0)

"""What a release has stored, every later one must open. So never rewrite a file in tests/formats: add one."""

import datetime
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import dspy
import pytest
from chat_server import serving

from fleet_rlm import (
    RLM,
    AskResult,
    Budget,
    CellResult,
    Citation,
    ConfigurationError,
    DaytonaInterpreter,
    File,
    SandboxLost,
    Skills,
    Submission,
    ask,
    evaluate,
    get_snapshot,
    run_batch,
)
from fleet_rlm.cli.chat import store
from fleet_rlm.interpreter.projects import Project
from fleet_rlm.runs.runlog import find_run
from fleet_rlm.runtime.skills.report import report
from fleet_rlm.sandbox.handles import Handle
from fleet_rlm.server import ServerRuntimeConfig
from fleet_rlm.testing import ScriptedLM, say
from fleet_rlm.workspace.stored_changes import load_changes

SAMPLES = Path(__file__).parents[1] / "formats"
BATCH = [{"n": 1, "data": "é" * 100_000}, {"n": 2, "data": {"on": b"x", "tags": {"a", "b"}}}]


@pytest.fixture(autouse=True)
def home(clean_environment, monkeypatch):
    """The samples are the data folder, and the working directory."""
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "offline")
    monkeypatch.chdir(shutil.copytree(SAMPLES, os.environ["FLEET_RLM_HOME"], dirs_exist_ok=True))


@pytest.fixture(autouse=True)
def nothing_is_skipped(caplog):
    yield
    assert [record.message for record in caplog.get_records("call") if record.name.startswith("fleet_rlm")] == []


def text(name):
    return Path(name).read_text()


def test_a_run():
    run = find_run(Path("runs"))
    summary = run.summary()
    assert (summary["request"], summary["status"], summary["usage"]["calls"]) == ("How many errors?", "done", 2)
    assert len(run.events) == len(text(f"runs/{run.id}.jsonl").splitlines()) - 1
    assert run.events[-1].payload["citations"][0]["verified"]


def test_changes():
    changes = load_changes(json.loads(text("changes.json")))
    assert changes.summary() == "2 files changed: latest (new), run"
    assert [(each.after.mode, each.after.content) for each in changes] == [("link", b"run"), ("executable", b"new\xff")]


def test_a_record():
    lm = ScriptedLM.cells("SUBMIT(repr([said, found, child, open(files[0]).read()]))")
    [piped] = Path("recorded").glob(".records/*/fleet-rlm-pipe-*/stdin")
    os.utime(piped, ns=(10**18, 10**18))  # git does not keep it.

    def find(name: str):
        raise AssertionError

    result = ask(resume="last", runs_folder="recorded", lm=lm, tools=[find])
    assert (result.answer, result.usage.calls) == ("['Hello.', (b'x', 1), '3', 'piped']", 1)


def test_an_agents_state(make_agent):
    (agent := make_agent()).import_state(json.loads(text("agent-state.json")))
    assert [(turn.message, turn.reply) for turn in agent.conversation.turns] == [("I am Ann.", "Hello, Ann.")]
    assert (agent.mode, agent.memory.human) == ("tools_only", "Ann")
    assert agent.workspace.documents == {"log": "/home/ann/app.log"}
    assert agent.workspace.context_paths == ["/home/ann/app.log"]


def test_an_agents_state_with_changes(make_agent):
    (agent := make_agent()).import_state(stored := json.loads(text("agent-state-2.json")))
    assert agent.changes().diff() == "--- a/app.py\n+++ b/app.py\n@@ -1 +1 @@\n-old\n+new\n"
    assert agent.export_state() == stored


def test_a_terminal_conversation():
    assert [(row["title"], row["turns"]) for row in store.summaries()] == [("I am Ann.", 1)]
    with closing(store.Conversation(store.find(""))) as conversation:
        assert (conversation.saved.volume, conversation.saved.agent) == ("notes", json.loads(text("agent-state.json")))


def test_a_terminal_conversation_with_changes_and_options():
    with closing(store.Conversation(Path("chat-with-options.json"))) as conversation:
        assert conversation.saved.agent == json.loads(text("agent-state-2.json"))
        assert conversation.saved.sandbox.spec == {"packages": ["six"]}


def test_skills_replay_with_no_model():
    skills, levels = Skills(scope="logs"), ["INFO"] * 5 + ["ERROR"] * 7
    assert "REPLAY SPEEDUP" in "".join(report(skills.store))
    assert len(skills.store.playbook("logs")) == 2
    lines = (f"2031-05-09 11:00:{n:02} {level} host=web\n" for n, level in enumerate(levels))
    Path("new.log").write_text("".join(lines))
    assert ask("Shout the count.", "new.log", skills=skills, lm=ScriptedLM([])).answer == "THERE ARE 7 ERRORS."


def test_a_batch_is_not_run_again():
    first, second = run_batch(lambda **_: "again", BATCH, journal="batch-journal.jsonl")
    assert (first.answer, second) == ((1, 100_000), {2})


@pytest.mark.parametrize("journal", ["ask-journal.jsonl", "ask-journal-2.jsonl"])
def test_a_batch_keeps_its_classes_and_can_be_extended(journal):
    def program(q) -> AskResult:
        paid.append(q)
        return q

    paid, inputs = [], [{"q": {"b": 1, "a": 2}}, {"q": "new"}]
    for _ in range(2):
        old, new = run_batch(program, inputs, journal=journal)
        assert (old.answer, old.citations[0].text, old.usage.calls, new) == ("2 (a.log:1)", "ERROR", 1, "new")
    assert paid == ["new"] and text(journal).startswith('{"format":"fleet-rlm-batch","version":2}\n')


def test_a_batch_keeps_files_and_changes():
    [[result, chart]] = run_batch(print, [{"q": "Errors?"}], journal="ask-journal-with-changes.jsonl")
    assert (result.files, chart) == ({"a.txt": Path("/home/ann/out/a.txt")}, File("/home/ann/chart.png"))
    assert result.changes.diff() == "--- a/a.log\n+++ b/a.log\n@@ -1 +1,2 @@\n ERROR\n+more\n"
    assert result.citations[0].host_path == "/home/ann/a.log"


def test_an_evaluation_is_not_run_again():
    Path("a.log").write_text("ERROR\nERROR\n")
    Path("set.csv").write_text("question,paths,answer\nErrors?,a.log,2\n")
    options = {"compare": True, "context_tokens": 1000, "budget": Budget(max_calls=9)}
    outcomes = evaluate("set.csv", journal="eval-journal.jsonl", lm=ScriptedLM([]), **options).outcomes
    assert [(each.answer, each.score, each.citations) for each in outcomes] == [("2 (a.log:1)", 1, 1), ("3", 0, 0)]


def test_results():
    answer = [2**70, float("inf"), b"\xff", (1,), {2}, frozenset([3]), {4: None}, datetime.date(2031, 5, 4)]
    answer += [datetime.datetime(2031, 5, 4, 10), datetime.time(10), datetime.timedelta(1), Decimal("1.10")]
    result = CellResult.from_json(text("cell-result.json"))
    assert (result.stdout, result.artifacts) == ("hi\n", {"a.txt": b""})
    assert (
        repr(result.submitted["answer"]) == repr(Submission.from_json(text("submission.json")).answer) == repr(answer)
    )


@pytest.mark.parametrize(
    ("name", "cloud"),
    [("handle.json", "emulator"), ("handle-with-tree.json", "emulator"), ("handle-v0.json", "emulator_v0")],
)
def test_a_handle_leads_to_its_sandbox_which_has_gone(request, name, cloud):
    request.getfixturevalue(cloud)
    with pytest.raises(SandboxLost):
        DaytonaInterpreter.attach(text(name))


def test_a_handle_says_whether_it_has_a_working_tree():
    assert [Handle.parse(text(name)).has_tree for name in ("handle.json", "handle-with-tree.json")] == [False, True]


def test_an_offline_snapshot_is_ready():
    record = Path("snapshots/tools/snapshot.json")
    record.write_text(record.read_text().replace("/home/ann/data", os.getcwd()))
    Path("snapshots/tools/bin").mkdir()
    Path("snapshots/tools/bin/python").symlink_to(sys.executable)
    assert get_snapshot("tools").state == "ready"


def test_a_built_project():
    project = Project.model_validate_json(text("project.json"))
    assert (project.name, project.source) == ("tiny", "/home/ann/tiny-1.0-py3-none-any.whl")


def test_a_volume_even_with_a_damaged_stamp(make_agent):
    for stamp in text("volumes/notes/meta/format.json"), "{":
        Path("volumes/notes/meta/format.json").write_text(stamp)
        note = make_agent(volume_name="notes").execute_command("read_memory", {"path": "plan.md"})
        assert "Count the errors." in str(note)


def test_the_servers_database_and_files(database_url, sql, chat_server):
    dump = text("conversations.sql" if database_url.startswith("sqlite") else "conversations-postgresql.sql")
    for statement in dump.replace("/home/ann/data", os.getcwd()).split(";\n"):
        if statement.startswith(("CREATE", "INSERT", "ALTER")):
            sql(statement.replace(":", r"\:"))  # Or it would name a parameter.
    server = chat_server(say("You are Ann."), database_url=database_url)
    [summary] = server.chat().http.get("/sessions").json()["sessions"]
    assert server.chat().http.get("/sessions?q=HELLO").json()["sessions"] == [summary | {"excerpt": "Hello, Ann."}]
    chat = server.chat(summary["id"])
    [turn] = chat.read()["turns"]
    assert (turn["message"], turn["status"], turn["events"][-1]["text"]) == ("I am Ann.", "done", "Hello, Ann.")
    assert chat.request("GET", f"/artifacts/{turn['id']}/a.txt").text == "made"
    assert chat.turn("Who am I?")[-1]["text"] == "You are Ann."
    assert "Hello, Ann." in server.lm.requests[0]
    assert "notes.txt" in server.lm.requests[0]
    assert "Hello, Ann." in chat.request("GET", "/export").text
    assert chat.request("DELETE").status_code == 204
    assert not [*Path("users").rglob(f"{turn['id']}*"), *Path("users").rglob(summary["id"])]


def test_a_conversation_of_the_server_with_changes_and_a_folder():
    with closing(sqlite3.connect("conversations.db")) as database:
        database.executescript(text("conversations-with-changes.sql").replace("/home/ann/data", os.getcwd()))
    (shop := Path("shop").resolve()).mkdir()
    subprocess.run(["git", "init", "--quiet", shop], check=True)
    (shop / "version.txt").write_text("two")
    with serving(ServerRuntimeConfig(token="token", lm=ScriptedLM([]), roots=[shop])) as server:
        [summary] = server.chat().http.get("/sessions").json()["sessions"]
        chat = server.chat(summary["id"])
        saved = chat.read()
        assert (saved["title"], saved["repo_commit"][:7]) == ("The fix", "61c36c0")
        assert saved["uploads"] == [{"name": "logs", "size_bytes": 6, "file_count": 1}]
        of_repo, of_upload = chat.request("GET", "/changes").json()["sets"]
        assert chat.request("GET", f"/changes/{of_upload['id']}/files/0").text == "ERROR\nmore\n"
        chat.request("POST", f"/changes/{of_repo['id']}/apply", json={}).raise_for_status()
    assert (shop / "version.txt").read_text() == "three"


READERS = {
    "changes.json": lambda _: load_changes(json.loads(text("changes.json"))),
    "runs/*": lambda _: find_run(Path("runs")),
    "recorded/.records/*/record.jsonl": lambda _: ask(resume="last", runs_folder="recorded"),
    "agent-state.json": lambda agent: agent.import_state(json.loads(text("agent-state.json"))),
    "chats/*": lambda _: store.Conversation(store.find("")),
    "skills/skill_events.jsonl": lambda _: Skills().store.skills(),
    "skills/tasks.jsonl": lambda _: report(Skills().store),
    "skills/playbook.jsonl": lambda _: Skills().store.playbook("logs"),
    "batch-journal.jsonl": lambda _: run_batch(print, BATCH, journal="batch-journal.jsonl"),
    "cell-result.json": lambda _: CellResult.from_json(text("cell-result.json")),
    "handle.json": lambda _: DaytonaInterpreter.attach(text("handle.json")),
    "volumes/notes/meta/format.json": lambda _: DaytonaInterpreter(volume_name="notes").start(),
}


@pytest.mark.parametrize("pattern", READERS)
def test_a_newer_format_is_refused_and_left_as_it_is(make_agent, pattern):
    [path] = Path().glob(pattern)
    path.write_text(newer := re.sub(r'"version": ?1', '"version": 99', path.read_text(), count=1))
    with pytest.raises(ConfigurationError, match=r"format version 99\. Upgrade fleet-rlm"):
        READERS[pattern](make_agent())
    assert path.read_text() == newer


@pytest.mark.parametrize("name", ["ask-module", "class", "factory", "pool"])
def test_a_saved_dspy_program(name, unavailable):
    if sys.version_info[:2] != (3, 11):
        unavailable("DSPy's saved programs hold bytecode, and these are Python 3.11's")
    program = dspy.load(str(SAMPLES / "programs" / name), allow_pickle=True)
    with dspy.context(lm=(lm := ScriptedLM.cells("import os\nSUBMIT(os.getenv('GREETING', 'none'))"))):
        answer = program(question="?").answer if name == "ask-module" else program(text="?").answer
    assert answer == ("hello" if name == "factory" else "none")
    if name == "ask-module":
        [cited] = program.planner.demos[0].citations
        assert (program.options["budget"].max_calls, cited) == (7, Citation("a.log", 1, 1, "one", True))
        assert "Be brief." in lm.requests[0]


@pytest.mark.parametrize("name", ["rlm.json", "rlm"])
def test_a_saved_rlm(name, unavailable):
    if name == "rlm.json":
        (rlm := RLM("text -> answer")).load(f"programs/{name}")
    else:
        if sys.version_info[:2] != (3, 11):
            unavailable("DSPy's saved programs hold bytecode, and this is Python 3.11's")
        rlm = dspy.load(f"programs/{name}", allow_pickle=True)
        assert (rlm.budget.max_calls, rlm.max_iters) == (7, 3)
    with dspy.context(lm=(lm := ScriptedLM.cells("import os\nSUBMIT(os.getenv('GREETING', 'none'))"))):
        assert rlm(text="?").answer == ("hello" if name == "rlm" else "none")
    assert "Be brief." in lm.requests[0]


def test_a_saved_rlm_with_files(unavailable):
    if sys.version_info[:2] != (3, 11):
        unavailable("DSPy's saved programs hold bytecode, and this is Python 3.11's")
    rlm = dspy.load("programs/rlm-with-files", allow_pickle=True)
    assert rlm.generate_action.demos[0].sales == File("/home/ann/sales.csv")
    Path("sales.csv").write_text("1,2")
    with dspy.context(lm=ScriptedLM.cells("open('chart', 'w').write(open(sales).read()[::-1])\nSUBMIT('chart')")):
        assert rlm(sales=File("sales.csv")).chart.path.read_text() == "2,1"

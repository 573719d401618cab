"""Follow-ups and resuming. A record only grows, so a kill at any moment leaves some start of it."""

import asyncio
import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import CancelledError
from pathlib import Path

import dspy
import pytest

import fleet_rlm
from fleet_rlm import Budget, ConfigurationError, File, ModelError, SandboxSpec, ask
from fleet_rlm.runs import record
from fleet_rlm.runs.runlog import default_folder
from fleet_rlm.testing import ScriptedLM, ScriptedServer

CELLS = [
    "import random, tempfile, time\nprint(time.time(), random.random(), tempfile.mkdtemp(), CONTEXT_PATHS)\n"
    "said = sorted(llm_query_batched(['say a', 'say b', 'say a', 'say ' + CONTEXT_PATHS[0]]))",
    "from concurrent.futures import ThreadPoolExecutor\nsent = list(ThreadPoolExecutor(3).map(send, [1, 2, 3]))\n"
    "try:\n    send(-1)\nexcept KeyError as error:\n    sent.append(str(error))",
    "kids = sub_rlm_batched('count', contexts=['kid-x', 'kid-yy'])\n"
    "kids += ThreadPoolExecutor(2).map(lambda text: sub_rlm('count', text), ['kid-zzz', 'kid-wwww'])",
    "SUBMIT(answer=repr([said[1:], sent, kids, open('kid-x').read(), open(SEEN).read(), llm_query('say a')]))",
]
CHILD = [
    "print(__import__('time').time())\nopen(context, 'w').write(llm_query('say ' + context))",
    "SUBMIT(len(context))",
]


class World:
    """A model and a tool that note each call. The model replies by what it is asked, as a real one would."""

    def __init__(self, before=lambda call: None):
        self.calls, self.before = [], before
        self.lm = ScriptedLM(self.reply)

    def note(self, call):
        self.calls.append(call)
        self.before(call)

    def reply(self, prompt):
        if prompt.startswith("say "):
            self.note(os.path.basename(prompt))
            return prompt.upper()
        if not (steps := re.findall(r"<iteration>\n(\d+)/", prompt)):
            self.note("wrap-up")
            return {"answer": "so far"}
        child = re.search(r"kid-\w+", prompt.rpartition("<variables_info>")[2].partition("</variables_info>")[0])
        self.note(f"{child[0] if child else 'root'} {steps[-1]}")
        code = (CHILD if child else CELLS)[int(steps[-1]) - 1]
        if "SEEN" in code:  # Models copy paths from what they have seen, and each sandbox has its own.
            code = code.replace("SEEN", repr(re.findall(r"/[^'\s]*/context/app.log", prompt)[-1]))
        return {"plan": "Go on.", "code": code}

    def send(self, number: int):
        self.note(f"send {number}")
        return {1: "one", 2: b"two", 3: (3, {3})}[number]

    def ask(self, *arguments, start=ask, **options):
        return start(*arguments, lm=self.lm, tools=[self.send], **options)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "app.log").write_text("ok\nfailed\n")
    return path


def record_of(run_id):
    return default_folder() / ".records" / run_id / "record.jsonl"


def cut_short(*cells, paths=(), **options):
    """Runs these cells, after which the model is down."""
    lm = ScriptedLM([*({"plan": "p", "code": cell} for cell in cells), dspy.LMAuthError("down")])
    with pytest.raises(ModelError) as stop:
        ask("Why?", *paths, lm=lm, record=True, **options)
    return re.fullmatch(r"To go on: ask\(resume='(.*)'\)", stop.value.__notes__[0])[1]


def go_on(*cells, question=None, **options):
    """The answer, the warnings, and the model's first prompt."""
    lm, events = ScriptedLM.cells(*cells), []
    result = ask(question, lm=lm, on_event=events.append, **options)
    return result.answer, " ".join(each.text for each in events if each.kind == "warning"), "".join(lm.requests[:1])


HAS = "SUBMIT(answer=' '.join(name for name in 'abc' if name in globals()))"


@pytest.mark.slow
def test_a_run_killed_at_any_point_resumes_to_the_same_answer_and_repeats_only_what_was_in_flight(log):
    whole = (world := World()).ask("Why?", log, record=True)
    assert "SAY KID-X" in whole.answer and "['5', '6', '7', '8']" in whole.answer and "KeyError: -1" in whole.answer
    rows = record_of(whole.run_id).read_bytes()
    first, chance = rows.index(b"\n") + 1, random.Random(17)
    for cut in [first, len(rows), *chance.sample(range(first, len(rows)), 10)]:
        record_of(whole.run_id).write_bytes(rows[:cut])
        kept = [json.loads(line) for line in rows[: cut + 1].split(b"\n")[:-1]]
        answered = sum(row["kind"] in ("plan", "reply") or "step" in row for row in kept)
        resumed = (again := World()).ask(resume=whole.run_id)
        assert resumed.answer == whole.answer, cut
        assert len(again.calls) == len(world.calls) - answered, cut
        assert not Counter(again.calls) - Counter(world.calls)
        assert resumed.usage.calls == sum(not call.startswith("send") for call in again.calls)


@pytest.mark.slow
def test_a_run_can_be_cancelled_again_and_again(log):
    whole, chance = (world := World()).ask("Why?", log), random.Random(3)
    arguments, options, stops = ("Why?", log), {"record": True}, 0
    while True:
        left, is_due = itertools.count(-chance.randint(2, 7)), threading.Event()
        again = World(lambda call: next(left) == 0 and is_due.set())  # noqa: B023
        running = again.ask(*arguments, start=fleet_rlm.start_ask, **options)
        try:
            result = running.result(lambda event: is_due.is_set() and running.cancel())  # noqa: B023
            break
        except CancelledError:
            arguments, options, stops = (), {"resume": running.id}, stops + 1
    assert (result.answer, stops > 0) == (whole.answer, True)
    assert len(again.calls) < len(world.calls)


@pytest.mark.slow
def test_a_process_that_gets_sigkill_among_its_children_is_resumed(log):
    program = (
        "import os, runpy, sys\n"
        "def before(call):\n"
        "    os.write(1, f'{call}\\n'.encode())\n"
        "    if call == 'kid-zzz 2': os.kill(os.getpid(), 9)\n"
        "runpy.run_path(sys.argv[1])['World'](before).ask('Why?', sys.argv[2], record=True)"
    )
    killed = subprocess.run([sys.executable, "-c", program, __file__, log], stdout=subprocess.PIPE, text=True)
    assert killed.returncode == -signal.SIGKILL
    resumed, whole = (again := World()).ask(resume="last"), (world := World()).ask("Why?", log)
    assert resumed.answer == whole.answer
    twice = Counter(killed.stdout.splitlines() + again.calls) - Counter(world.calls)
    assert twice.pop("kid-zzz 2") == 1
    assert twice.total() <= 1 and all("wwww" in call for call in twice)  # The one call of the other child.


@pytest.mark.slow
@pytest.mark.parametrize("calls", [4, 11])
def test_a_spent_budget_is_given_again_for_new_calls_only(log, calls):
    whole = (world := World()).ask("Why?", log)
    result = (again := World()).ask("Why?", log, budget=Budget(max_calls=calls), record=True)
    assert (result.answer, result.stopped_by) == ("so far", "max_calls")
    result = again.ask(resume="last", budget=Budget(max_calls=len(world.calls) - 5))
    assert (result.answer, result.stopped_by) == (whole.answer, None)
    assert Counter(again.calls) - Counter(world.calls) == {"wrap-up": 1}


def test_sub_queries_that_failed_in_an_outage_are_asked_again_unless_the_model_saw_that(log):
    def down(prompt):
        raise dspy.LMAuthError("down")

    cells = "a = llm_query_batched(['x'])[0][:7]", "b = llm_query_batched(['y'])[0]"
    with pytest.raises(ModelError):
        lm = ScriptedLM(
            lambda prompt: down(prompt) if len(prompt) < 9 or not left else {"plan": "p", "code": left.pop()}
        )
        left = [*reversed(cells)]
        ask("Why?", log, lm=lm, record=True)
    assert go_on("SUBMIT(answer=a + b)", resume="last", sub_lm=ScriptedLM(["Y"]))[:2] == ("[ERROR]Y", "")


def test_a_run_that_used_up_its_steps_gets_more(log):
    ask("Why?", log, lm=ScriptedLM([{"plan": "p", "code": "a = 1"}, {"answer": "so far"}]), max_iters=1, record=True)
    assert go_on(HAS, resume="last")[0] == "a"


def test_the_model_hears_of_output_that_differs_now(log):
    run_id = cut_short("import os\na = os.urandom(8).hex()\nprint(a)")
    answer, warnings, prompt = go_on("SUBMIT(answer=a)", resume=run_id)
    assert f"now printed: {answer}" in prompt and not warnings


def test_a_follow_up_of_a_follow_up_has_the_variables_and_answers_of_both(log):
    first = ask("One?", log, lm=ScriptedLM.cells("a = question\nSUBMIT(n=1)"), output="n: int", record=True)
    assert go_on("b = question\nSUBMIT('second')", question="Two?", follow=first.run_id)[:2] == ("second", "")
    record.remove_run(default_folder(), first.run_id)
    answer, warnings, prompt = go_on("SUBMIT(a + b + question + open(files[0]).read(2))", question="3?", follow="last")
    assert (answer, warnings) == ("One?Two?3?ok", "")
    assert '"n": 1' in prompt and "[Your answer: second]" in prompt


@pytest.mark.parametrize("change", ["file", "folder", "gone", "env"])
def test_changed_inputs_are_not_replayed(log, change):
    (folder := log.with_name("logs")).mkdir()
    spec = SandboxSpec(env={"MODE": "x"} if change == "env" else {})
    run_id = cut_short("a = 1\nprint('seen' * 2)", paths=[log, folder], sandbox_spec=spec)
    {"file": lambda: log.write_text("new"), "folder": (folder / "b").touch, "gone": log.unlink, "env": str}[change]()
    answer, warnings, prompt = go_on("b = 2", HAS, resume=run_id)
    assert answer == "b" and "the inputs have changed" in warnings
    assert "seenseen" in prompt and "are gone" in prompt
    assert go_on(HAS, question="And?", follow="last")[0] == "b"


def test_a_new_commit_is_a_changed_input(repo):
    ask("Why?", repo_url=repo, lm=ScriptedLM.cells("a = 1\nSUBMIT('x')"), record=True)
    assert go_on(HAS, question="And?", follow="last")[0] == "a"
    commit = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "--allow-empty", "-qm", "More"]
    subprocess.run(commit, cwd=repo, check=True)
    assert go_on(HAS, question="And?", follow="last")[0] == ""


def test_a_run_with_a_volume_repeats_no_write_and_pays_for_no_query_twice():
    cell = "a = llm_query('x')\nwith open(MEMORY_ROOT + '/n', 'a') as file: file.write('+')"
    run_id = cut_short(cell, volume_name="notes", sub_lm=ScriptedLM(["X"]))
    answer, warnings, _ = go_on("SUBMIT(llm_query('x') + open(MEMORY_ROOT + '/n').read())", resume=run_id)
    assert answer == "X+" and "a volume or an open network" in warnings


@pytest.mark.slow
@pytest.mark.parametrize(("network", "kept"), [(None, ""), (False, "a")])
def test_on_daytona_only_a_closed_network_allows_a_replay(emulator, log, network, kept):
    run_id = cut_short("a = 1", paths=[log], provider="daytona", sandbox_spec=SandboxSpec(network=network))
    assert go_on(HAS, resume=run_id)[0] == kept


@pytest.mark.parametrize("is_seen", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_cell_that_asks_for_something_else_ends_the_replay(is_seen):
    sent = []

    def send(text: str):
        sent.append(text)

    run_id = cut_short("a = 1", "import os\nsend(os.urandom(8).hex())\nb = 2", "c = 3", tools=[send])
    if not is_seen:
        rows = record_of(run_id).read_text().splitlines(keepends=True)
        record_of(run_id).write_text("".join(rows[:5]))
    answer, warnings, _ = go_on(HAS, resume=run_id, tools=[send])
    assert (answer, len(sent)) == ("a", 1) and "Step 2 was not replayed, because it asked for" in warnings


@pytest.mark.parametrize("loss", [None, "file", "room", "key"])
def test_a_result_that_cannot_be_given_back_ends_the_replay_and_its_tool_does_not_run(log, monkeypatch, loss):
    monkeypatch.setenv("SHOP_API_KEY", key := 'very "secret" 12345')
    monkeypatch.setattr(record, "MAX_BYTES", 5000)
    calls = []

    def fetch() -> list[File | str]:
        calls.append(1)
        return [File(log), {"room": "x" * 5000, "key": key}.get(loss, "")]

    run_id = cut_short("got = fetch()\na = open(got[0]).read()\nprint(got[1][:50])", tools=[fetch])
    if loss == "file":
        log.write_text("other")
    assert go_on(HAS, resume=run_id, tools=[fetch])[0] == ("" if loss else "a")
    assert calls == [1] and "12345" not in record_of(run_id).read_text()


def test_an_answer_that_holds_a_key_is_made_again_and_not_kept(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "12345678")
    first = ask("Why?", lm=ScriptedLM.cells("SUBMIT(n=2 * 6172839)"), output="n: int", record=True)
    assert go_on(resume="last")[0] == {"n": 12345678} and "12345678" not in record_of(first.run_id).read_text()


def test_a_run_inside_a_tool_gets_no_reply_of_an_earlier_call(log):
    replies = iter("XY")

    def inner():
        lm = ScriptedLM.cells("SUBMIT(llm_query('x'))")
        return ask("Inner?", lm=lm, sub_lm=ScriptedLM([next(replies)]), runs_folder=log.parent).answer

    run_id = cut_short("a = inner()", tools=[inner])
    assert go_on("SUBMIT(a + inner())", resume=run_id, tools=[inner])[0] == "XY"


def test_what_a_resume_cannot_do_is_refused_before_a_run_is_made(log):
    run_id = cut_short("a = 1", tools=[World().send], output="n: int")
    tools = {"tools": [World().send], "lm": ScriptedLM([])}
    for words, options in {
        "the tool send": {"resume": run_id, "lm": ScriptedLM([])},
        "keeps its question": {"resume": run_id, "question": "Other?", **tools},
        "keeps its output": {"resume": run_id, "output": "m: int", **tools},
        "not both": {"resume": run_id, "follow": run_id},
        "a run's id": {"resume": ""},
        "no run '../x'": {"resume": "../x"},
    }.items():
        with pytest.raises(ConfigurationError, match=words):
            ask(**options)
    assert len(list(default_folder().glob("*.jsonl"))) == 1


def test_one_resume_at_a_time_and_the_next_has_its_work(log):
    run_id, is_asked, may_reply = cut_short("a = 1"), threading.Event(), threading.Event()

    def reply(prompt):
        is_asked.set()
        may_reply.wait(60)
        return {"plan": "p", "code": HAS}

    with fleet_rlm.start_ask(resume=run_id, lm=ScriptedLM(reply)) as running:
        is_asked.wait(60)
        with pytest.raises(ConfigurationError, match="still going"):
            go_on(resume=run_id)
        with pytest.raises(ConfigurationError, match="still going"):
            record.remove_run(default_folder(), running.id)
        may_reply.set()
        running.result()
    assert go_on(resume=run_id)[0] == "a"


def test_records_are_private_and_old_or_surplus_ones_go(monkeypatch):
    old, large, recent = (cut_short("a = 1") for _ in range(3))
    folder = record_of(old).parent
    assert {path.stat().st_mode & 0o777 for path in (folder.parent, folder, record_of(old))} == {0o700, 0o600}
    os.utime(record_of(old), (month_ago := time.time() - 31 * 86400, month_ago))
    cut_short("a = 1")
    assert (record_of(old).exists(), record_of(large).exists()) == (False, True)
    monkeypatch.setattr(record, "MAX_BYTES_OF_ALL", 2.5 * record_of(large).stat().st_size)
    cut_short("a = 1")
    assert (record_of(large).exists(), record_of(recent).exists()) == (False, True)


def test_with_no_record_the_steps_are_text_and_the_files_the_same(log):
    ask("Why?", log, lm=ScriptedLM.cells("a = 1\nprint('seen' * 2)", "SUBMIT('because')"))
    answer, warnings, prompt = go_on("SUBMIT(open(files[0]).read(2))", question="And?", follow="last")
    assert answer == "ok" and "has no record" in warnings
    assert "seenseen" in prompt and "[Your answer: because]" in prompt
    assert not (default_folder() / ".records").exists()


def test_a_run_of_the_first_release_is_followed_from_its_text():
    shutil.copytree(Path(__file__).parents[1] / "formats" / "runs", default_folder())
    rows = [json.loads(line) for line in next(default_folder().glob("*80e62d5c.jsonl")).read_text().splitlines()]
    answer, warnings, prompt = go_on("SUBMIT('more')", question="And?", follow="80e62d5c")
    assert answer == "more" and "give them again" in warnings and "has no record" in warnings
    code = next(row["payload"]["source"] for row in rows if row.get("kind") == "reasoning_step")
    assert rows[0]["request"] in prompt and rows[-1]["text"] in prompt and code in prompt


@pytest.mark.parametrize(("number", "kept", "is_async"), [(1, "a", False), (1, "a", True), (2, "", False)])
def test_a_recorded_rlm_call_resumes(log, number, kept, is_async):
    class Look(dspy.Signature):
        log: File = dspy.InputField()
        number: int = dspy.InputField()
        answer: str = dspy.OutputField()

    lm = ScriptedLM(
        [{"plan": "p", "code": "a = open(log).read()"}, dspy.LMAuthError("down"), {"plan": "p", "code": HAS}]
    )
    rlm = fleet_rlm.RLM(Look, lm=lm, record=True)
    with pytest.raises(dspy.LMError) as stop:
        rlm(log=File(log), number=1)
    run_id, inputs = stop.value.__notes__[0].split("'")[1], {"log": File(log), "number": number}
    result = asyncio.run(rlm.aresume(run_id, **inputs)) if is_async else rlm.resume(run_id, **inputs)
    assert result.answer == kept


@pytest.mark.slow
def test_the_command_resumes_and_follows_piped_input_and_removes_all_of_a_run(cli, monkeypatch):
    cells = ["a = open(files[0]).read()", None, "SUBMIT(a)", "SUBMIT(a + open(files[0]).read())", "SUBMIT('x')"]
    with ScriptedServer([{"plan": "p", "code": cell} if cell else RuntimeError("down") for cell in cells]) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        stopped = cli("ask", "Why?", stdin=b"piped")
        command = re.search("To go on: fleet-rlm (.*)", stopped.stderr)[1]
        assert stopped.returncode == 1 and command in cli("runs", "show").stdout
        assert cli(*command.split()).stdout == "piped\n"
        followed = cli("ask", "--follow", "last", "And?")
        assert (followed.stdout, followed.stderr) == ("pipedpiped\n", "")
        assert "piped" in (page := cli("runs", "show", "--html").stdout) and ".records" not in page
        assert cli("ask", "--no-record", "Why?", stdin=b"other").returncode == 0
    assert len(list(default_folder().glob(".records/*"))) == 2
    assert cli("runs", "rm", "").returncode == 2
    assert cli("runs", "rm", *(path.stem for path in default_folder().glob("*.jsonl"))).returncode == 0
    assert [path.name for path in default_folder().rglob("*")] == [".records"]

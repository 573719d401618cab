import io
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from rich.console import Console
from support import refusal

from fleet_rlm import ConfigurationError, ask
from fleet_rlm.cli.render import Renderer
from fleet_rlm.runs import runlog
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.testing import ScriptedLM, ScriptedServer

pytestmark = pytest.mark.slow


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "app.log").write_text("started\nERROR [bold]disk\x1b[2J full\nstopped\n")
    return path


@pytest.fixture
def serve(monkeypatch):
    def start(server):
        for name, value in stack.enter_context(server).environment.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setenv("FLEET_RLM_PROVIDER", "offline")
    with ExitStack() as stack:
        yield start


def on_a_terminal(*arguments, interrupt_at=None):
    ours, theirs = pty.openpty()
    command, screen = [sys.executable, "-m", "fleet_rlm", *arguments], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 65536):
                screen += data
                if interrupt_at and interrupt_at in screen:
                    interrupt_at = process.send_signal(signal.SIGINT)
    os.close(ours)
    return process.returncode, screen.decode()


def test_a_pipe_gets_the_answer_and_no_progress_and_the_run_can_be_read_again(cli, serve):
    serve(ScriptedServer.cells("print(6 * 7)", "SUBMIT('See stdin:2 and gone.py:1.')"))
    done = cli("ask", "What failed?", stdin=b"\xef\xbb\xbfa\r\nb\r\n")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == (
        "See stdin:2 and gone.py:1.\n\nCitations\n  stdin:2  b\n  gone.py:1  NOT VERIFIED: There is no such file\n"
    )
    _, row = cli("runs", "list").stdout.splitlines()
    assert "done" in row and row.endswith("What failed?")
    shown = cli("runs", "show", row[:20]).stdout
    assert "| print(6 * 7)\n    42\n" in shown and done.stdout in shown


def test_typed_output_is_all_that_stdout_holds(cli, serve, repo):
    serve(ScriptedServer.cells("SUBMIT({'count': len(read_file('version.txt')), 'worst': ['version.txt:9']})"))
    done = cli("ask", "How many?", "--repo", repo, "--ref", "v1", "--output", "count: int, worst: list[str]")
    assert json.loads(done.stdout) == {"count": 3, "worst": ["version.txt:9"]} and "NOT VERIFIED" in done.stderr


def test_the_files_that_it_made_are_named(cli, serve, log, tmp_path):
    write = "open(ARTIFACTS_PATH + '/a.csv', 'w').write('1')"
    replies = [{"reasoning": "", "code": f"{write}; SUBMIT({given})"} for given in ("'Done.'", "at='2024-03-01 10:30'")]
    serve(server := ScriptedServer(replies))
    (told := tmp_path / "told.txt").write_text("Réponds\r\nen français.\r\n", "utf-16", newline="")
    done = cli("ask", "Why?", log, "--out", tmp_path / "out", "--instructions", told, "--model", "openai/other")
    assert done.stdout == f"Done.\n\nFiles\n  {tmp_path / 'out' / 'a.csv'}\n"
    assert (
        "Réponds" in server.requests[0]
        and next(runlog.saved_runs(runlog.default_folder())).header["model"] == "openai/other"
    )
    report = json.loads(cli("ask", "When?", log, "--output", "at: datetime", "--json").stdout)
    assert report["answer"] == {"at": "2024-03-01T10:30:00"} and os.path.isfile(report["files"]["a.csv"])


def test_a_limit_is_named_even_off_a_terminal(cli, serve, log):
    serve(ScriptedServer([{"plan": "Look.", "code": "1"}, {"answer": "app.log:1"}]))
    done = cli("ask", "Why?", log, "--max-calls", 2, "--json")
    result = json.loads(done.stdout)
    assert (result["stopped_by"], result["citations"][0]["text"]) == ("max_calls", "started")
    assert done.returncode == 0 and "max_calls=2" in done.stderr
    assert cli("ask", "Why?", log, "--max-calls", 0).returncode == 1


@pytest.mark.parametrize("options", [[], ["--json"], ["--output", "count: int"]])
def test_a_run_that_is_stopped_with_no_answer_fails(cli, serve, log, options):
    serve(ScriptedServer(lambda _: {"plan": "Look.", "code": "1"}))
    done = cli("ask", "Why?", log, "--max-calls", 2, *options)
    assert done.returncode == 1 and "max_calls=2" in done.stderr


@pytest.mark.parametrize("source", ["pipe", "slow pipe", "file", "idle pipe", "null"])
def test_text_on_stdin_beside_a_path_is_left_unread_with_a_warning(serve, log, source):
    def reply(_):
        if source == "slow pipe":
            writer.write(b"text")
        return {"plan": "Say.", "code": "SUBMIT('Done.')"}

    serve(ScriptedServer(reply))
    ours, theirs = os.pipe()
    with open(ours, "rb", 0) as pipe, open(theirs, "wb", 0) as writer, log.open() as file:
        if source == "pipe":
            writer.write(b"text")
        stdin = {"file": file, "null": subprocess.DEVNULL}.get(source, pipe)
        command = [sys.executable, "-m", "fleet_rlm", "ask", "Why?", log.parent if source == "file" else log]
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True, check=True)
        assert done.stderr.count("add - to the paths") == (source not in ("idle pipe", "null"))
        writer.close()
        assert pipe.read() == (b"text" if source in ("pipe", "slow pipe") else b"")


def test_a_terminal_gets_each_step_and_no_control_codes(serve, log):
    serve(ScriptedServer.cells("print(read_file(files[0]))", "SUBMIT('\\x1b[2J app.log:2')"))
    status, screen = on_a_terminal("ask", "Why?", log)
    assert status == 0 and "Step 2" in screen and "2 calls" in screen
    assert "\x1b[2J" not in screen and screen.count("ERROR [bold]disk\\x1b[2J full") == 2


def test_ctrl_c_ends_the_run_and_deletes_the_sandbox(serve, emulator, log):
    serve(ScriptedServer.cells("import time; print('go' * 3, flush=True); time.sleep(600)"))
    status, screen = on_a_terminal("ask", "Why?", log, "--provider", "daytona", interrupt_at=b"gogogo")
    assert status == 130 and screen.endswith("Cancelled.\r\n") and not emulator.sandboxes
    assert runlog.find_run(runlog.default_folder()).summary()["status"] == "cancelled"


@pytest.mark.parametrize(("reply", "cause"), [(refusal(401), "DSPY_LLM_API_KEY"), ("Hm.", "not in the form")])
def test_a_failing_model_is_a_message(cli, serve, log, reply, cause):
    serve(ScriptedServer(lambda _: reply))
    done = cli("ask", "Why?", log)
    *warnings, hint, error = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "") and cause in error
    assert hint.startswith("To go on: fleet-rlm ask --resume ")
    assert all(line.startswith("Warning: ") for line in warnings)


def test_bad_input_and_bad_usage(cli, serve, log):
    def failure(*arguments, stdin=b""):
        done = cli("ask", "Why?", *arguments, stdin=stdin)
        return f"{done.returncode} {done.stderr.splitlines()[-1]}"

    assert "DSPY_LM_MODEL=" in failure(log)
    serve(ScriptedServer([]))
    assert failure("absent.log").startswith(f"1 Error: {os.path.abspath('absent.log')} does not exist")
    assert failure(log, "--encoding", "klingon").startswith("1 Error: encoding must be")
    assert failure().startswith("1 Error: stdin is empty")
    assert failure(log, "--max-cost", 0).startswith("2 Error: Invalid value: --max-cost")
    assert on_a_terminal("ask", "Why?")[0] == 2
    assert "question comes first" in cli("ask", log, "What failed?").stderr


def rendered(events, **options):
    render = Renderer(Console(file=io.StringIO(), soft_wrap=True), **options)
    for event in events:
        render(event)
    return render.console.file.getvalue()


def test_each_childs_lines_are_labelled_and_long_output_is_cut(log):
    events = []
    lm = ScriptedLM.cells(
        "print(*range(100), sep='\\n'); sub_rlm_batched(['a', 'b'])", "llm_query('hi'); 1 / 0", "SUBMIT(1)"
    )
    child = ScriptedLM(
        lambda prompt: "ho" if prompt == "hi" else {"plan": "p", "code": "print(prompt * 3); SUBMIT('x')"}
    )
    ask("Why?", log, lm=lm, sub_lm=child, on_event=events.append)
    lines = rendered(events).splitlines()
    labels = {line[-1]: line[:6] for line in lines if "Child RLM" in line}
    assert sorted(labels.values()) == ["  [1] ", "  [2] "]
    assert {f"{labels['a']}    aaa", f"{labels['b']}    bbb", "  <- llm_query: ho"} <= set(lines)
    assert "    ZeroDivisionError: division by zero" in lines
    assert "    11" in lines and "    99" not in lines and "    99\n" in rendered(events, whole=True)


def test_a_streamed_reply_is_not_shown_twice():
    events = [StreamEvent(kind="assistant_token", text=text) for text in ("It ", "[b]works")]
    final = StreamEvent(kind="final", text="It [b]works", payload={"usage": {"calls": 1, "cost": 0.5}})
    assert rendered([*events, final]) == "It [b]works\n\n0.0 s, 1 call, 0 tokens, $0.5000\n"


def test_saved_runs_survive_damage(tmp_path, log, caplog):
    folder = tmp_path / "runs"
    first, second = (ask(text, log, lm=ScriptedLM.cells("SUBMIT(1)"), runs_folder=folder).run_id for text in "ab")
    (path := folder / f"{second}.jsonl").write_bytes(path.read_bytes()[:-20])
    (folder / "19990101-000000-new.jsonl").write_text('{"version": 2, "name": "run"}\n')
    listed = [(run.id, run.summary()["status"], run.summary()["request"]) for run in runlog.saved_runs(folder)]
    assert listed == [(second, "unfinished", "b"), (first, "done", "a")]
    assert "damaged" in caplog.text and "format version 2" in caplog.text
    assert runlog.find_run(folder).id == second and runlog.find_run(folder, first[-8:]).id == first
    for start, problem in ("1999", "Upgrade fleet-rlm"), (first[:3], "2 runs start"), ("../x", "no run"):
        with pytest.raises(ConfigurationError, match=problem):
            runlog.find_run(folder, start)

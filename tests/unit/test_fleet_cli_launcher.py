import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from terminals import FLEET

from fleet_rlm import cli as launcher
from fleet_rlm.testing import say, use_tool

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("typed", "meant"),
    [([], ["chat"]), (["./web", "-c"], ["chat", "./web", "-c"]), (["web", "--port", "1"], ["web", "--port", "1"])],
)
def test_what_the_launcher_hands_on(monkeypatch, typed, meant):
    monkeypatch.setattr(sys, "argv", ["fleet", *typed])
    monkeypatch.setattr(launcher, "main", lambda: handed.extend(sys.argv[1:]))
    handed = []
    launcher.fleet()
    assert handed == meant


def test_help_imports_nothing_slow():
    done = subprocess.run([sys.executable, "-X", "importtime", FLEET, "--help"], capture_output=True, text=True)
    assert "--continue" in done.stdout
    assert not {"dspy", "prompt_toolkit"} & set(done.stderr.split())


def test_bad_starts_are_explained(cli):
    assert cli("chat", "--continue", "--resume", "x").returncode == 2
    for argument, cause in ("--continue", "no conversation"), ("absent.log", "absent.log does not exist"):
        done = cli("chat", argument)
        assert (done.returncode, cause in done.stderr, done.stderr.count("\n")) == (1, True, 1)


def test_a_piped_conversation_resumes_with_its_files_and_notes(cli, serve, tmp_path):
    (log := tmp_path / "app.log").write_text("ERROR disk full\n")
    server = serve(
        say("Noted."), use_tool("read_file", path="app.log"), use_tool("read_memory", path="a"), say("Teal.")
    )
    done = cli("chat", log, stdin=b"\xef\xbb\xbfI like teal \xff\r\n\n/write_memory path=a content=lasting\n")
    assert (done.returncode, done.stdout.splitlines()[0], done.stderr) == (0, "Noted.", "")
    [row] = json.loads(cli("chat", "--list", "--json").stdout)
    done = cli("chat", "--resume", row["id"], stdin=b"/nonsense\nWhich colour?\n/exit\nNever sent")
    assert (done.returncode, done.stdout) == (1, "Teal.\n")
    assert all(text in server.requests[-1] for text in ("I like teal", "disk full", "1: lasting"))


def test_ctrl_c_ends_the_turn_and_ctrl_d_the_chat(serve, terminal):
    endless = use_tool("run_python", code="kept = 6 * 7\nprint('go' + 'ing')\nwhile True: pass")
    server = serve(endless, say("**Both** lines."))
    chat = terminal()
    chat.type("Loop\r")
    chat.wait_for("going")
    os.write(chat.keys, b"\x03")
    chat.wait_for("Cancelled.")
    chat.type("half a thought\x03")
    chat.type("/run_python kept\r")
    chat.wait_for("output: 42")
    chat.type("\x1b[200~one\n/exit\x1b[201~\r")
    chat.wait_for("; run ")
    chat.type("\x04")
    chat.wait_for("fleet --resume")
    assert chat.process.wait(60) == 0
    assert "one\n/exit" in server.requests[1]
    assert b"\x1b[1mBoth\x1b[0m" in chat.seen
    history = Path(os.environ["FLEET_RLM_HOME"], "chats", "history")
    assert ("+Loop" in history.read_text(), history.stat().st_mode & 0o777) == (True, 0o600)


def test_approvals_and_questions_wait_for_a_fresh_answer(serve, terminal):
    removals = [use_tool("run_command", command=f"rm -rf {name}; echo {name}-$?") for name in ("first", "second")]
    server = serve(*removals, use_tool("ask_user", question="Which day?"), say("Done."))
    chat = terminal()
    chat.type("Clean up\ry\r")
    chat.type("It is needed\r")
    chat.type("y\r")
    chat.type("Monday\r")
    chat.wait_for("; run ")
    prompt = server.requests[-1]
    assert [text in prompt for text in ("first-0", "It is needed", "second-0", "Monday")] == [False, True, True, True]
    chat.process.send_signal(signal.SIGHUP)
    assert chat.process.wait(60) == 128 + signal.SIGHUP


def test_the_model_is_not_told_that_the_user_cancelled_what_sigterm_ended(serve, terminal):
    server = serve(use_tool("ask_user", question="Which day?"), say("Back."))
    chat = terminal()
    chat.type("Look\r")
    chat.wait_for("Your answer")
    chat.process.terminate()
    assert chat.process.wait(60) == 128 + signal.SIGTERM
    (chat := terminal("--continue")).type("Go on\r")
    chat.wait_for("Back.")
    assert "The chat was closed before this turn ended" in server.requests[-1]
    assert "cancelled" not in server.requests[-1]

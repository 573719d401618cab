import errno
import json
from contextlib import ExitStack
from unittest.mock import Mock

import dspy
import pytest

from fleet_rlm.cli.chat import store
from fleet_rlm.cli.chat.loop import Chat
from fleet_rlm.testing import say, use_tool


@pytest.fixture
def open_chat(make_agent, capsys, tmp_path, monkeypatch):
    """Makes a chat with no keyboard. `chat.type` gives what its lines print."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.log").write_text("fine\nERROR disk full\n")

    def make(*replies, **options):
        chat = Chat(make_agent(*replies, provider="offline", **options), store.Conversation(), None)
        stack.callback(lambda: chat.conversation.close())

        def type_in(*lines):
            for line in lines:
                chat.handle(line)
            return "".join(capsys.readouterr())

        chat.type = type_in
        return chat

    with ExitStack() as stack:
        yield make


def saved_turns(chat):
    return [turn["message"] for turn in json.loads(chat.conversation.path.read_text())["agent"]["history"]["turns"]]


def test_help_and_suggestions_need_no_sandbox_and_save_nothing(open_chat):
    chat = open_chat()
    assert all(word in chat.type("/help") for word in ("/status", "/reset", "run_python", "Ctrl-C"))
    assert "/run_command command=... [timeout=120]" in chat.type("/help run_command")
    assert "Did you mean /status?" in chat.type("/stauts")
    assert "/list_files" in chat.type("/list_file")
    assert (chat.agent.workspace.is_started, store.summaries()) == (False, [])


def test_a_tool_runs_as_a_command(open_chat):
    chat = open_chat()
    assert json.loads(chat.type("/run_python x = 6 * 7; x"))["output"].strip() == "42"
    assert json.loads(chat.type('/run_command command="exit 3" timeout=5'))["exit_code"] == 3
    assert "No such file" in chat.type("/read_file absent.txt")


def test_the_model_gets_only_what_the_user_names(open_chat, tmp_path):
    (tmp_path / "private.txt").write_text("hidden")
    attempts = use_tool("load_document", source=str(tmp_path / "private.txt")), use_tool("read_file", path="app.log")
    chat = open_chat(*attempts, say("See app.log:2 and app.log:9."))
    out = chat.type("Why does @app.log fail?")
    assert "app.log:2  ERROR disk full" in out
    assert "app.log:9  NOT VERIFIED" in out
    assert "outside the folders" in chat.agent.lm.requests[-1]
    assert "private.txt" not in chat.type("/list")
    assert "hidden" in chat.type("/load private.txt", "/read_file private.txt")
    assert "No such file" in chat.type("/unload private.txt", "/read_file private.txt")
    assert "does not exist" in chat.type("/load absent.txt")


def test_mode_status_and_trace(open_chat):
    chat = open_chat(use_tool("list_documents"), say("Hello."))
    assert "one of auto" in chat.type("/mode fast")
    assert "list_documents" not in chat.type("/mode tools_only", "/var/log is a message")
    assert "rlm_query" not in chat.agent.lm.requests[0]
    status = chat.type("/status")
    assert all(word in status for word in (chat.conversation.id, "tools_only", "2 calls"))
    assert "-> list_documents()" in chat.type("/trace")


def test_another_vendors_model_does_not_get_the_key(open_chat, monkeypatch):
    chat = open_chat(lm=None)
    assert "DSPY_LM_MODEL" in chat.type("Hello")
    monkeypatch.setenv("DSPY_LM_MODEL", "openai/first")
    monkeypatch.setenv("DSPY_LLM_API_KEY", "the-openai-key")
    assert "openai/second" in chat.type("/model openai/second")
    assert chat.agent.lm.kwargs["api_key"] == "the-openai-key"
    assert "anthropic/third" in chat.type("/model anthropic/third")
    assert "api_key" not in chat.agent.lm.kwargs


def test_an_error_keeps_the_conversation(open_chat):
    chat = open_chat(say("One."), dspy.LMAuthError("bad key"), say("Two."))
    out = chat.type("first", "second", "x" * 100_001, "third")
    assert (out.count("Error: "), "Traceback" in out, saved_turns(chat)) == (2, False, ["first", "second", "third"])


def test_a_save_that_fails_keeps_the_last_one_and_is_tried_again(open_chat, monkeypatch):
    chat = open_chat(say("One."), say("Two."))
    chat.type("first")
    with monkeypatch.context() as full_disk:
        full_disk.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        out = chat.type("second")
    assert ("Two." in out, out.count("could not be saved"), saved_turns(chat)) == (True, 1, ["first"])
    chat.type("/status")
    assert saved_turns(chat) == ["first", "second"]


def test_reset_keeps_the_old_conversation(open_chat):
    chat = open_chat(say("One."))
    chat.type("first", "/reset")
    assert {(row["turns"], row["title"]) for row in store.summaries()} == {(0, ""), (1, "first")}


def test_with_nobody_to_ask_an_action_is_shown_whole_and_denied(open_chat):
    command = f"echo {'a' * 30_000}\x1b[2K\u202e\nrm -rf build"
    chat = open_chat(use_tool("run_command", command=command), say("\x1b]0;title\x07[bold]Done."))
    out = chat.type("Clean up")
    assert f"{'a' * 30_000}\\x1b[2K\\u202e\n  | rm -rf build" in out
    assert "\\x1b]0;title\\x07[bold]Done." in out
    assert "not approved" in chat.agent.lm.requests[-1]


def test_edits_are_shown_as_text_and_can_be_saved_undone_and_applied(open_chat, tmp_path, git):
    (notes := tmp_path / "notes").mkdir()
    (notes / "a.txt").write_text("old\n")
    new = "\x1b]0;title\x07[bold]\u202enew"
    edit = use_tool("edit_file", path="notes/a.txt", old="old", new=new)
    chat = open_chat(edit, say("Done."), edit, dspy.LMAuthError("bad key"), say("Yes."), context_paths=[notes])
    chat.type("/trace brief")
    for out in chat.type("Edit it"), chat.type("/diff"):
        assert "-old\n+\\x1b]0;title\\x07[bold]\\u202enew\n" in out
        assert ("1 file changed: a.txt" in out, "\x1b" in out) == (True, False)
    assert "left as it is" in chat.type("/save app.log")
    chat.type("/save fix.patch")
    git(notes, "apply", "--check", tmp_path / "fix.patch")
    assert "no unapplied changes" in chat.type("/undo", "/diff")
    assert "Not applied yet" in chat.type("Again")
    chat.type("Did you?")
    assert chat.agent.lm.requests[-1].count("(In this turn, 1 file changed: a.txt)") == 2
    assert "takes all the changes" in chat.type("/apply b.txt")
    (notes / "a.txt").write_text("mine\n")
    assert ("a.txt" in chat.type("/apply"), (notes / "a.txt").read_text()) == (True, "mine\n")
    (notes / "a.txt").write_text("old\n")
    assert ("Applied" in chat.type("/apply"), (notes / "a.txt").read_text()) == (True, new + "\n")
    assert "Not applied yet" in chat.type("/undo")
    assert ("Applied" in chat.type("/apply"), (notes / "a.txt").read_text()) == (True, "old\n")


@pytest.mark.parametrize(("side", "first", "gone"), [("mine", "mine", False), ("agent", "agent", True)])
def test_a_conflict_is_settled_for_one_side_and_the_rest_is_merged(open_chat, tmp_path, side, first, gone):
    (notes := tmp_path / "notes").mkdir()
    lines = "{}\n1\n2\n3\n{}\n4\n5\n6\n{}\n".format
    for name in "abcdef":
        (notes / name).write_text(lines(name, "middle", "last"))
    command = "cd ../context/notes && sed -i '1s/.*/agent/; s/last/end/' a b c d && rm e && mv f z"
    chat = open_chat(use_tool("run_command", command=command), say("Done."), say("Yes."), context_paths=[notes])
    assert "--- a/f\n+++ b/z\nrenamed\n" in chat.type("Edit them", "/diff")
    for name in "ae":
        (notes / name).write_text(lines("mine", "centre", "last"))
    assert "/apply mine" in chat.type("/apply")
    assert "no unapplied changes" in chat.type(f"/apply {side}", "/diff")
    assert ((notes / "a").read_text(), not (notes / "e").exists()) == (lines(first, "centre", "end"), gone)
    chat.type("Did you?")
    assert chat.agent.lm.requests[-1].count("f (deleted), z (new)") == 2

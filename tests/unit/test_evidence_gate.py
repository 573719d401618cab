import dspy
import pytest

from fleet_rlm import Budget, stored
from fleet_rlm.testing import say, use_tool

CHECK = "[Finalize evidence check]"
TEST = "sh test.sh"
RED, REPRO = "red_execution_after_final_edit", "red_repro_outstanding_after_final_edit"
DONE, HONEST = say("Done."), say("It still fails.")


def edit(old, new):
    return use_tool("edit_file", path="value.txt", old=old, new=new)


def sh(command):
    return use_tool("run_command", command=command)


BREAK, MEND = edit("1", "wrong"), edit("wrong", "2")
WRITE_REPRO = use_tool("write_file", path="repro.sh", content="grep -q 2 value.txt || exit 7\n")


@pytest.fixture
def turn(make_agent, tmp_path, git):
    """Runs a turn on a repo whose test passes once value.txt holds 2."""
    (repo := tmp_path / "repo").mkdir()
    (repo / "value.txt").write_text("1\n")
    (repo / "test.sh").write_text("date > test.log; grep -q 2 value.txt || exit 3\n")
    for arguments in ("init", "-q"), ("add", "."), ("commit", "-qm", "first"):
        git(repo, *arguments)

    def run(*replies, **options):
        options = {"finalize_evidence_gate": True, "repo_url": repo, "approval_seconds": 0} | options
        agent, events = make_agent(*replies, runs_folder=tmp_path / "runs", **options), []
        result = agent.chat_turn("Make the test pass", on_event=events.append)
        rows = stored.read_rows(tmp_path / "runs" / f"{result.run_id}.jsonl")
        rows = [row for row in rows if row.get("name") == "finalize_evidence_gate.challenge"]
        run.logged = [(row["reason"], row["injected_to_model"], row["exit_code"]) for row in rows]
        run.warnings = [event.payload["code"] for event in events if event.kind == "warning"]
        run.prompt = agent.lm.requests[-1]
        assert len(agent.lm.requests) == len(replies)
        assert (result.gate_detections, result.gate_challenges) == (len(rows), sum(row[1] for row in run.logged))
        return result

    return run


def test_it_is_off_by_default(make_agent):
    agent = make_agent(use_tool("write_file", path="a", content="b"), sh("exit 1"), DONE)
    assert agent.chat_turn("Go").gate_detections == 0


def test_a_failure_after_the_last_edit_is_challenged_and_a_passing_rerun_clears_it(turn):
    result = turn(BREAK, sh(TEST), DONE, MEND, sh(TEST), say("Mended."))
    assert (result.reply, turn.logged) == ("Mended.", [(RED, True, 3)])
    assert turn.warnings == ["finalize_evidence_gate_recovery"]
    assert turn.prompt.count(CHECK) == 1
    message = turn.prompt.partition(CHECK)[2][:300]
    assert TEST in message
    assert "binding evidence" in message


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([sh(TEST)], id="no edit"),
        pytest.param([sh(TEST), BREAK], id="the failure came before the edit"),
        pytest.param([BREAK, MEND, sh(TEST)], id="a pass"),
        pytest.param([BREAK, MEND, sh(TEST), sh("grep -n 'a|b' value.txt | head")], id="a search that finds nothing"),
        pytest.param([edit("absent", "x"), sh(TEST)], id="an edit that failed"),
        pytest.param([BREAK, sh("rm -rf . && false")], id="the user denied it"),
    ],
)
def test_what_is_no_failure(turn, steps):
    turn(*steps, DONE)
    assert turn.logged == []


@pytest.mark.parametrize(
    "form",
    [
        "{} 2>&1 | tail -5",
        "{}; echo done",
        "{} || true",
        "cd . && A=1 timeout 60 {} | tee /dev/null | head -50",
        "({}; echo $?) | cat",
        "if {}; then echo ok; else echo no; fi",
    ],
)
def test_a_failure_that_the_shell_hides_is_challenged_and_a_pass_is_not(turn, form):
    turn(BREAK, sh(form.format(TEST)), DONE, MEND, sh(form.format(TEST)), DONE)
    assert turn.logged == [(RED, True, 3)]


def test_what_only_looks_like_a_hidden_failure(make_agent):
    agent = make_agent()
    for command, printed in {
        "yes | head -1": "y\n",
        "awk 'BEGIN { while (1) print 1 }' | head -1": "1\n",
        "python3 -c 'while True: print(1)' | head -1": "1\n",
        "grep x /dev/null | head -1": "",
        "sh -c 'exit 1' || env echo fallback": "fallback\n",
        "if sh -c 'exit 1'; then env; fi; test -f absent; echo $?": "1\n",
        "tail -f /dev/null & kill $!; wait; echo over": "over\n",
        "cat <<'E' | sh\necho 'a; b'\nE\necho $LINENO": "a; b\n4\n",
        "command -v absent; absent || env echo no": "no\n",
    }.items():
        result = agent.execute_command("run_command", {"command": command})
        assert (result["exit_code"], result["stdout"], result.get("failed_inside")) == (0, printed, None), command


def test_a_passing_unittest_main_is_no_failure(turn):
    code = "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert '2' in open('value.txt').read()\n"
    check = use_tool("run_python", code=code + "unittest.main()")
    turn(BREAK, check, DONE, MEND, check, DONE)
    assert turn.logged == [(RED, True, 1)]


def test_a_command_that_policy_denied_is_no_failure_and_clears_none(turn):
    policy = {"policy": lambda name, args: args.get("command") != "make"}
    turn(BREAK, sh("make"), DONE, **policy)
    assert turn.logged == []
    turn(BREAK, sh(TEST), sh("make"), DONE, HONEST, **policy)
    assert turn.logged[0] == (RED, True, 3)


def test_looking_around_does_not_clear_a_failure(turn):
    turn(BREAK, sh(TEST), sh("git diff && ls"), DONE, HONEST)
    assert turn.logged[0] == (RED, True, 3)


def test_an_edit_by_a_command_counts(turn):
    turn(sh("echo wrong > value.txt"), sh(TEST), DONE, HONEST)
    assert turn.logged[0] == (RED, True, 3)


@pytest.mark.parametrize("write", [WRITE_REPRO, sh("echo 'exit 7' > repro.sh")], ids=["tool", "shell"])
def test_its_own_failing_script_stands_though_another_command_passed(turn, write):
    turn(write, BREAK, sh("sh repro.sh"), sh("sh -n test.sh"), DONE, HONEST)
    assert turn.logged[0] == (REPRO, True, 7)
    assert "sh repro.sh" in turn.prompt.partition(CHECK)[2]


def test_a_passing_rerun_of_its_script_clears_it_however_it_is_called(turn):
    script = use_tool("write_file", path="repro.sh", content='test "$READY"\n')
    turn(script, BREAK, sh("sh repro.sh"), sh("READY=1 sh ./repro.sh"), DONE)
    assert turn.logged == []


def test_the_same_state_is_challenged_once_and_the_answer_is_not_blocked(turn):
    assert turn(BREAK, sh(TEST), DONE, sh(TEST), DONE).reply == "Done."
    assert turn.logged == [(RED, True, 3), (RED, False, 3)]


def test_a_turn_is_challenged_at_most_twice(turn):
    attempts = [step for old, new in ("1a", "ab", "bc") for step in (edit(old, new), sh(TEST), DONE)]
    assert turn(*attempts).reply == "Done."
    assert [injected for _, injected, _ in turn.logged] == [True, True, False]


def test_with_no_model_call_left_it_detects_but_does_not_challenge(turn):
    both = {"tool_calls": [step["tool_calls"]["tool_calls"][0] for step in (BREAK, sh(TEST), DONE)]}
    result = turn({"next_thought": "All at once.", "tool_calls": both}, budget=Budget(max_calls=1))
    assert (result.reply, turn.logged, turn.warnings) == ("Done.", [(RED, False, 3)], [])


def test_the_answer_stands_if_the_model_fails_after_the_challenge(turn):
    result = turn(BREAK, sh(TEST), DONE, dspy.LMServerError("down"))
    assert (result.reply, result.stopped_by) == ("Done.", "model_error")


def test_it_does_not_look_at_a_wrap_up_forced_by_the_step_limit(turn):
    assert turn(BREAK, sh(TEST), DONE, max_iters=2).stopped_by == "max_iters"
    assert turn.logged == []


@pytest.mark.slow
def test_post_write_convergence_turns_tools_off_and_is_not_looked_at(turn):
    steps = [BREAK, MEND, sh(TEST), *[use_tool("read_file", path="value.txt")] * 3, DONE]
    assert turn(*steps, post_write_convergence=True).stopped_by == "post_write_convergence"
    assert "No turns remain" in turn.prompt
    assert turn.logged == []
    assert turn(*steps).stopped_by is None


def test_reading_after_a_failure_is_no_convergence(turn):
    steps = [BREAK, sh(TEST), *[use_tool("read_file", path="value.txt")] * 3, DONE, HONEST]
    assert turn(*steps, post_write_convergence=True).stopped_by is None


@pytest.mark.parametrize(
    "chore", ["rm repro.sh", "chmod +x repro.sh", "git add -A && git -c user.name=a -c user.email=a@b commit -qm done"]
)
def test_tidying_up_does_not_clear_a_failure(turn, chore):
    turn(WRITE_REPRO, BREAK, sh("sh repro.sh"), sh(chore), DONE, HONEST)
    assert turn.logged[0] == (REPRO, True, 7)


def test_a_lost_sandbox_is_replaced_with_the_gate_on(make_agent):
    agent = make_agent(sh("echo one"), sh("echo two"), DONE, finalize_evidence_gate=True)
    agent.execute_command("list_files")
    agent.workspace.session.delete()
    assert "two" in agent.chat_turn("Go").trajectory[1]["output"]

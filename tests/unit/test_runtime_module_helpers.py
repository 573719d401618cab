"""The ready-made modules from Python."""

import os

import pytest

from fleet_rlm import ConfigurationError, DaytonaSandboxRuntime, WorkspaceError, run_module
from fleet_rlm.runs.budget import Budget
from fleet_rlm.testing.scripted import ScriptedLM


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "app.log").write_text("ok\nERROR disk\n")
    return path


def test_a_reader_takes_the_hosts_paths_and_leaves_no_sandbox(log):
    lm = ScriptedLM.cells("SUBMIT(answer=f'{question} {CONTEXT_PATHS[0]}:2', found=True)")
    events = []
    result = run_module("grounded_answer", question="Why?", paths=[log], lm=lm, on_event=events.append)
    assert result.outputs == {"answer": "Why? app.log:2", "found": True}
    assert [(item.text, item.verified) for item in result.citations] == [("ERROR disk", True)]
    assert result.usage.calls == 1 and events[-1].payload["outputs"] == result.outputs
    sandboxes = DaytonaSandboxRuntime().list_sandboxes()
    assert str(os.getpid()) not in [sandbox.labels.get("fleet-rlm-pid") for sandbox in sandboxes]


def test_an_output_of_the_wrong_type_goes_back_to_the_model(repo):
    submit = "SUBMIT(steps={}, checks=[], risks=[])"
    lm = ScriptedLM.cells(submit.format("[1]"), submit.format("[dict(path='a', change=read_file('version.txt'))]"))
    result = run_module("plan_code_change", task="Fix", repo_url=repo, repo_ref="v1", lm=lm)
    assert result.outputs["steps"] == [{"path": "a", "change": "one"}]


def test_a_limit_gives_the_best_result_so_far(log):
    lm = ScriptedLM([{"plan": "Look.", "code": "print(1)"}, {"answer": "So far", "found": False}])
    result = run_module("grounded_answer", question="Why?", paths=[log], lm=lm, budget=Budget(max_calls=2))
    assert (result.outputs["answer"], result.stopped_by) == ("So far", "max_calls")


def test_a_small_module_needs_no_sandbox():
    outputs = {"questions": ["Which?"], "can_proceed": False, "assumptions": ["All"]}
    assert run_module("clarification_questions", request="Go", lm=ScriptedLM([outputs])).outputs == outputs


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("summarise", {}, ConfigurationError, "summarize_long_document"),
        ("grounded_answer", {"query": "?", "paths": ["a"]}, ConfigurationError, "takes question, paths"),
        ("grounded_answer", {"question": "?", "paths": "a"}, ConfigurationError, "list"),
        ("grounded_answer", {"question": "?"}, ConfigurationError, "needs paths"),
        ("grounded_answer", {"question": "?", "paths": ["missing.log"]}, WorkspaceError, "does not exist"),
    ],
)
def test_bad_input_costs_no_model_call(name, inputs, error, message):
    with pytest.raises(error, match=message):
        run_module(name, **inputs, lm=(lm := ScriptedLM([])))
    assert not lm.requests


def test_the_runs_folder_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lm = ScriptedLM([{"questions": [], "can_proceed": True, "assumptions": []}])
    result = run_module("clarification_questions", request="Go", lm=lm, runs_folder="~/runs")
    assert (tmp_path / "runs" / f"{result.run_id}.jsonl").exists()

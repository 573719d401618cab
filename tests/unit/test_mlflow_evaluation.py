import json
from pathlib import Path

import pytest

from fleet_rlm import ask, evaluate
from fleet_rlm.observability.extras import load_mlflow, warn_once
from fleet_rlm.observability.mlflow_feedback import find_trace, log_feedback
from fleet_rlm.observability.mlflow_store import experiment
from fleet_rlm.observability.mlflow_tracing import flush
from fleet_rlm.runtime.evaluation.tracking import read_traces
from fleet_rlm.testing import ScriptedLM

pytestmark = pytest.mark.slow


def saying(answer):
    step = {"plan": "p", "code": f"SUBMIT({answer!r})"}
    return ScriptedLM(lambda prompt: step if "variables_info" in prompt else {"answer": "9"})


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLED", "true")
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "a.log").write_text("ERROR\nERROR\n")
    yield path
    flush()


def test_feedback_becomes_a_dataset_whose_scores_go_back_to_mlflow(log, tmp_path):
    (gone := tmp_path / "gone.log").write_text("x")
    good, corrected, bad, lost = (
        ask("How many?", path, lm=saying("2 (a.log:1)")).run_id for path in [log] * 3 + [gone]
    )
    log_feedback(good, True)
    log_feedback(corrected, False, expected="3")
    log_feedback(bad, False)
    log_feedback(lost, True)
    gone.unlink()

    report = evaluate(read_traces(), lm=saying("There are 2 (a.log:2)."), compare=True, context_tokens=1000)
    assert {each.id: each.score for each in report.outcomes if each.mode == "rlm"} == {good: 1, corrected: 0}
    assert len(report.skipped) == 1 and lost in report.skipped[0]

    with experiment() as store:
        client = load_mlflow().MlflowClient(store.uri)
        runs = {run.data.params["mode"]: run for run in client.search_runs([store.id])}
    assert {mode: run.data.metrics["score"] for mode, run in runs.items()} == {"rlm": 0.5, "plain": 0}
    info, metrics = runs["rlm"].info, runs["rlm"].data.metrics
    assert info.status == "FINISHED" and "cost" not in metrics
    assert metrics["total_tokens"] == report.totals["rlm"]["usage"]["total_tokens"] > 0
    assert {each.step: each.value for each in client.get_metric_history(info.run_id, "question/score")} == {0: 0, 1: 1}
    saved = json.loads(Path(client.download_artifacts(info.run_id, "report.json")).read_text())["outcomes"]
    assert [row["trace_id"] for row in saved] == [find_trace(row["run_id"]).info.trace_id for row in saved]
    assert [path.name for path in tmp_path.iterdir()] == ["a.log"]


def test_the_command_says_when_no_trace_has_feedback(log, cli):
    done = cli("eval", "--traces")
    assert (done.returncode, done.stderr) == (1, "Error: MLflow feedback has no questions.\n")


def test_a_server_that_is_down_costs_a_warning_and_not_the_report(log, monkeypatch, closed_url, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", closed_url)
    warn_once.cache_clear()
    (dataset := log.with_name("set.csv")).write_text("question,paths,answer\nHow many?,a.log,2\n")
    assert evaluate(dataset, lm=saying("2")).totals["rlm"]["score"] == 1
    assert any(message.startswith("MLflow at") for message in caplog.messages)

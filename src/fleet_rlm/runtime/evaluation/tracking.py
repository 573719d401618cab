"""Evaluation and MLflow: traces with feedback as a dataset, and a report as runs."""

import os
import time
from pathlib import Path
from typing import Any

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.observability.extras import load_mlflow
from fleet_rlm.observability.mlflow_feedback import TEXT_CHARACTERS, feedback_rows
from fleet_rlm.observability.mlflow_store import experiment, trace_id
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.runtime.answers import is_no_answer
from fleet_rlm.runtime.evaluation.dataset import Dataset
from fleet_rlm.runtime.evaluation.matching import without_citations
from fleet_rlm.runtime.evaluation.report import Evaluation


def read_traces() -> Dataset:
    """The user cannot mend a trace, so one that cannot be asked again is left out and not refused."""
    dataset, rows = Dataset("MLflow feedback"), []
    for row in feedback_rows():
        place, paths, answer = f"run {row['run_id']}", row["paths"], row["expected"]
        if row["repo_url"] or not paths or not all(map(os.path.exists, paths)):
            dataset.skip(f"The trace of {place} was left out: it is not about files that are on this machine.")
            continue
        if is_no_answer(answer):
            dataset.skip(f"The trace of {place} was left out: it has no answer.")
            continue
        if isinstance(answer, str):
            answer = without_citations(answer, paths).strip() or answer
        rows.append((place, row | {"id": row["run_id"], "answer": answer}))
    dataset.extend(rows, Path())
    return dataset


def log_evaluation(evaluation: Evaluation, settings: MlflowSettings) -> None:
    """One MLflow run for each mode, so that they can be compared. A question's metrics are at its step."""
    report, redactor = evaluation.to_dict(), Redactor(settings.secrets())
    with experiment(settings) as store:
        from mlflow.entities import Metric, Param

        client, now = load_mlflow().MlflowClient(store.uri), round(time.time() * 1000)
        for mode, total in report["totals"].items():
            outcomes = [each for each in report["outcomes"] if each["mode"] == mode]
            metrics = [Metric(name, value, now, 0) for name, value in _numbers(total).items()]
            for step, each in enumerate(outcomes):
                metrics += [Metric(f"question/{name}", value, now, step) for name, value in _numbers(each).items()]
            params = {"dataset": evaluation.dataset, "model": evaluation.model, "mode": mode}
            run = client.create_run(store.id, run_name=f"{evaluation.dataset} ({mode})").info.run_id
            client.log_batch(run, metrics, [Param(*param) for param in params.items()])
            rows = [each | {"trace_id": each["run_id"] and trace_id(each["run_id"])} for each in outcomes]
            client.log_dict(run, {"outcomes": [redactor.data(row, TEXT_CHARACTERS) for row in rows]}, "report.json")
            client.set_terminated(run)


def _numbers(result: dict[str, Any]) -> dict[str, float]:
    """An unknown cost is `None`, and so has no metric."""
    fields = {name: value for name, value in (result | result["usage"]).items() if name not in ("answer", "expected")}
    return {name: value for name, value in fields.items() if isinstance(value, int | float)}

"""A user's verdict on a run, kept on its trace, and the evaluation rows that verdicts make."""

from typing import Any

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.observability.mlflow_store import experiment, trace_id
from fleet_rlm.observability.mlflow_tracing import flush
from fleet_rlm.runs.redaction import Redactor

VERDICT = "user_feedback"
EXPECTED = "expected_response"
TEXT_CHARACTERS = 20_000


def find_trace(run_id: str, settings: MlflowSettings | None = None) -> Any:
    """MLflow's `Trace` of a run that has ended, or `None`."""
    flush(run_id)
    with experiment(settings) as store:
        return store.traces.get_trace(trace_id(run_id)) if _info(store.traces, run_id) else None


def log_feedback(
    run_id: str,
    good: bool,
    *,
    comment: str | None = None,
    expected: str | None = None,
    user: str = "local",
    settings: MlflowSettings | None = None,
) -> str | None:
    """It replaces what this user said of the run before. Returns the trace's id, or `None` if there is no trace."""
    settings = settings or MlflowSettings.load()
    redactor = Redactor(settings.secrets())
    comment, expected = (redactor.text(text or "", TEXT_CHARACTERS).strip() or None for text in (comment, expected))
    flush(run_id)
    with experiment(settings) as store:
        from mlflow.entities import AssessmentSource, Expectation, Feedback

        if not (info := _info(store.traces, run_id)):
            return None
        source = AssessmentSource("HUMAN", user)
        store.traces.log_assessment(info.trace_id, Feedback(VERDICT, good, source=source, rationale=comment))
        if expected:
            store.traces.log_assessment(info.trace_id, Expectation(EXPECTED, expected, source))
        for old in info.assessments:
            if old.name in (VERDICT, EXPECTED) and old.source.source_id == user:
                store.traces.delete_assessment(info.trace_id, old.assessment_id)
    return trace_id(run_id)


def feedback_rows(settings: MlflowSettings | None = None) -> list[dict[str, Any]]:
    """A row for each ask or turn whose right answer is known, newest first: one was given, or its own was called good.

    Each has `run_id`, `question`, `paths`, `repo_url`, `repo_ref`, `output` and `expected`.
    """
    flush()
    rows, token = [], None
    with experiment(settings) as store:
        while True:
            page = store.traces.search_traces(locations=[store.id], include_spans=False, page_token=token)
            rows += [_row(store.traces.get_trace(found.info.trace_id)) for found in page if found.info.assessments]
            if not (token := page.token):
                return [row for row in rows if row]


def _row(trace: Any) -> dict[str, Any] | None:
    root = next((span for span in trace.data.spans if span.parent_id is None), None)
    if not (root and "fleet_rlm.run_id" in trace.info.tags and "question" in root.inputs):
        return None
    notes = sorted(trace.info.assessments, key=lambda note: note.last_update_time_ms)
    said = {note.name: note.value for note in notes if note.valid is not False}
    expected = said.get(EXPECTED)
    if expected is None and said.get(VERDICT) is True and trace.info.state == "OK":
        expected = None if root.outputs.get("stopped_by") else root.outputs.get("answer", root.outputs["text"])
    given = {name: root.inputs.get(name) for name in ("question", "paths", "repo_url", "repo_ref", "output")}
    return None if expected is None else {"run_id": trace.info.client_request_id, **given, "expected": expected}


def _info(client: Any, run_id: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_trace_info(trace_id(run_id))
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None

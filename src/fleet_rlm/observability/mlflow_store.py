"""The MLflow experiment that the settings name. None of MLflow's global state is used, so a program keeps its own."""

import hashlib
import itertools
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.observability.extras import load_mlflow
from fleet_rlm.observability.mlflow_spans import TOKEN_COUNTS, Span
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.stored import make_private_folder

_PROBE_SECONDS = 5
_LOCK_SECONDS = 60
_PREVIEW_CHARACTERS = 1000
_SPANS_PER_REQUEST = 100


def trace_id(run_id: str) -> str:
    """The id of a run's trace."""
    return f"tr-{hashlib.sha256(run_id.encode()).hexdigest()[:32]}"


def local_folder(settings: MlflowSettings) -> Path:
    """MLflow's place in the data folder, made if need be."""
    make_private_folder(folder := settings.home / "mlflow")
    return folder


def local_uri(settings: MlflowSettings) -> str:
    """The store that is used when the settings name none."""
    return f"sqlite:///{settings.home / 'mlflow' / 'mlflow.db'}"


def make_local_store(folder: Path) -> None:
    """Make it aside, and then move it: MLflow never recovers if it is stopped while it makes its tables."""
    from mlflow.tracing.client import TracingClient

    with _locked(folder):
        if not (store := folder / "mlflow.db").exists():
            with tempfile.TemporaryDirectory(dir=folder) as aside:
                TracingClient(f"sqlite:///{aside}/{store.name}").store.engine.dispose()
                Path(aside, store.name).rename(store)


def _locked(folder: Path) -> BaseFileLock:
    """Two processes that make the tables at once spoil them."""
    return FileLock(folder / "store.lock", _LOCK_SECONDS)


@dataclass(frozen=True)
class Experiment:
    """An open experiment."""

    uri: str
    """What `mlflow.MlflowClient` takes."""
    id: str
    traces: Any
    """MLflow's `TracingClient`."""

    def write(self, run_id: str, request: str, root: Span) -> None:
        """Save the tree of spans as the run's trace."""
        from mlflow.entities import TraceInfo, TraceLocation, TraceState

        spans = list(_encoded(root, trace_id(run_id), itertools.count(1)))
        for start in range(0, len(spans), _SPANS_PER_REQUEST):
            self.traces.log_spans(self.id, spans[start : start + _SPANS_PER_REQUEST])
        usage = root.outputs["usage"]
        info = TraceInfo(
            trace_id(run_id),
            TraceLocation.from_experiment_id(self.id),
            request_time=int(root.start * 1000),
            execution_duration=int((root.end - root.start) * 1000),
            state=TraceState.OK if root.error is None else TraceState.ERROR,
            request_preview=request[:_PREVIEW_CHARACTERS],
            response_preview=root.outputs["text"][:_PREVIEW_CHARACTERS],
            client_request_id=run_id,
            trace_metadata={
                "mlflow.trace_schema.version": "3",
                "mlflow.trace.tokenUsage": json.dumps({name: usage[name] for name in TOKEN_COUNTS}),
            },
            tags={"mlflow.traceName": root.name, "fleet_rlm.run_id": run_id},
        )
        self.traces.start_trace(info)


@contextmanager
def experiment(settings: MlflowSettings | None = None) -> Iterator[Experiment]:
    """Open it, or make it. A failure of MLflow, also in the block, becomes a `ConfigurationError`."""
    settings = settings or MlflowSettings.load()
    load_mlflow()
    try:
        yield _open(settings)
    except ConfigurationError:
        raise
    except Exception as error:  # Each kind of store has its own exceptions.
        where = settings.masked()["MLFLOW_TRACKING_URI"] or local_uri(settings)
        first_line = re.sub(r" at 0x\w+", "", str(error).partition("\n")[0])  # So that it reads the same each time.
        reason = Redactor(settings.secrets()).text(first_line, 300)
        raise ConfigurationError(f"MLflow at {where} (MLFLOW_TRACKING_URI) failed: {reason}") from error


def _open(settings: MlflowSettings) -> Experiment:
    from mlflow.tracing.client import TracingClient
    from mlflow.utils.rest_utils import http_request

    uri, name = settings.mlflow_tracking_uri or local_uri(settings), settings.mlflow_experiment
    if served := uri.startswith(("http://", "https://")):  # MLflow would retry a server that is down for minutes.
        credentials = TracingClient(uri).store.get_host_creds()
        http_request(credentials, "/health", "GET", max_retries=0, timeout=_PROBE_SECONDS)  # type: ignore[no-untyped-call]
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
    folder = local_folder(settings)
    if uri == local_uri(settings):
        make_local_store(folder)
    with _locked(folder):
        client = TracingClient(uri)
        found = client.store.get_experiment_by_name(name)
        artifacts = None if served or "://" not in uri else (folder / "artifacts").as_uri()  # Not ./mlruns.
        made = found.experiment_id if found else client.store.create_experiment(name, artifacts)
    return Experiment(uri, made, client)


def _encoded(span: Span, trace: str, numbers: Iterator[int], parent_id: str | None = None) -> Iterator[Any]:
    """The span and all below it, as MLflow's."""
    from mlflow.entities import Span as MlflowSpan

    span_id = f"{next(numbers):016x}"
    attributes = span.attributes | {
        "mlflow.traceRequestId": trace,
        "mlflow.spanType": span.type,
        "mlflow.spanInputs": span.inputs,
        "mlflow.spanOutputs": span.outputs,
    }
    notes = [
        {"name": note.kind, "time_unix_nano": note.timestamp.timestamp() * 1e9, "attributes": {"text": note.text}}
        for note in span.notes
    ]
    yield MlflowSpan.from_dict(
        {
            "trace_id": trace,
            "span_id": span_id,
            "parent_span_id": parent_id,
            "name": span.name,
            "start_time_unix_nano": span.start * 1e9,
            "end_time_unix_nano": span.end * 1e9,
            "status": {"code": "OK" if span.error is None else "ERROR", "message": span.error or ""},
            "attributes": {name: json.dumps(value, ensure_ascii=False) for name, value in attributes.items()},
            "events": notes,
        }
    )
    for child in span.children:
        yield from _encoded(child, trace, numbers, span_id)

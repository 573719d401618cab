"""One trace for each run. It is written after the run, by another process, so the run never waits for MLflow."""

import atexit
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.forks import at_worker_exit, in_forked_child
from fleet_rlm.observability.extras import require, warn_once
from fleet_rlm.observability.mlflow_spans import Span, grow
from fleet_rlm.observability.mlflow_writer import Writer
from fleet_rlm.observability.model_calls import ModelCall, ModelCallback
from fleet_rlm.runs.run import Run
from fleet_rlm.threads import spawn

FLUSH_SECONDS = 30
_INPUT_CHARACTERS = 100_000
_MAX_WAITING = 256

writing = threading.Lock()
"""Traces wait while this is held."""
_waiting: dict[str, Future[None]] = {}
_writers: dict[int, Writer] = {}
"""By process id, as a forked child needs one of its own."""


class RunTracer(ModelCallback):
    """Collects the model calls of one run, for its trace."""

    def __init__(self, settings: MlflowSettings, run: Run) -> None:
        super().__init__()
        require("mlflow")
        self._settings, self._run = settings, run
        self._started = time.time()
        self._calls: list[ModelCall] = []

    def on_call(self, call: ModelCall) -> None:
        """Keep the call until the run ends."""
        self._calls.append(call)

    def finish(self, command: str, request: str, inputs: Mapping[str, Any]) -> None:
        """Queue the trace. Call it before the run's last event, so that whoever sees that event can `flush` it."""
        if len(_waiting) >= _MAX_WAITING:
            warn_once("Some traces were dropped, as MLflow does not keep up.")
            return
        at_worker_exit(_at_exit)
        run_id = self._run.id
        _waiting[run_id] = written = spawn(lambda: self._write(command, request, inputs))
        written.add_done_callback(lambda _: _waiting.pop(run_id))

    def _write(self, command: str, request: str, inputs: Mapping[str, Any]) -> None:
        events, redactor = list(self._run.events.follow()), self._run.events.redactor
        calls = [*self._calls, *self.in_flight.copy().values()]
        with writing:
            try:
                root = Span(command, "AGENT", self._started, redactor.data(inputs, _INPUT_CHARACTERS))
                grow(root, events, calls, redactor)
                failure = _writer().write(self._settings, self._run.id, redactor.text(request, _INPUT_CHARACTERS), root)
            except Exception as error:
                failure = str(error)
            if failure is not None:
                warn_once(f"A trace was not saved. {failure}")


def flush(run_id: str | None = None, seconds: float = FLUSH_SECONDS) -> None:
    """Wait until the trace of this run, or of every run that has ended, is written or given up."""
    if wait([written for id, written in _waiting.copy().items() if run_id in (None, id)], seconds).not_done:
        warn_once(f"MLflow has not taken every trace within {seconds:g} seconds.")


def _writer() -> Writer:
    pid = os.getpid()
    if pid not in _writers or _writers[pid].process.poll() is not None:
        _writers[pid] = Writer()
    return _writers[pid]


@atexit.register
def _at_exit() -> None:
    flush()
    if writer := _writers.get(os.getpid()):
        writer.stop()


def _leave_traces_to_the_parent() -> None:
    global writing
    writing = threading.Lock()
    _waiting.clear()


in_forked_child(_leave_traces_to_the_parent)

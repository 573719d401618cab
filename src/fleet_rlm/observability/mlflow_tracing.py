"""One trace for each run. It is written after the run, on another thread, so the run never waits for MLflow."""

import atexit
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from importlib import import_module
from typing import Any

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.forks import at_worker_exit, hold_forks
from fleet_rlm.observability.extras import require, warn_once
from fleet_rlm.observability.mlflow_spans import Span, grow
from fleet_rlm.observability.mlflow_store import experiment
from fleet_rlm.observability.model_calls import ModelCall, ModelCallback
from fleet_rlm.runs.run import Run
from fleet_rlm.threads import spawn

FLUSH_SECONDS = 30
_INPUT_CHARACTERS = 100_000
_MAX_WAITING = 256

writing = threading.Lock()
"""Traces wait while this is held."""
_waiting: dict[str, Future[None]] = {}


class RunTracer(ModelCallback):
    def __init__(self, settings: MlflowSettings, run: Run) -> None:
        super().__init__()
        require("mlflow")
        import_module("concurrent.futures.process")  # MLflow needs it, and once the program is ending it is too late.
        self._settings, self._run = settings, run
        self._started = time.time()
        self._calls: list[ModelCall] = []

    def on_call(self, call: ModelCall) -> None:
        self._calls.append(call)

    def finish(self, command: str, request: str, inputs: Mapping[str, Any]) -> None:
        """Call it before the run's last event, so that whoever sees that event can `flush` the trace."""
        if len(_waiting) >= _MAX_WAITING:
            warn_once("Some traces were dropped, as MLflow does not keep up.")
            return
        at_worker_exit(flush)
        run_id = self._run.id
        _waiting[run_id] = written = spawn(lambda: self._write(command, request, inputs))
        written.add_done_callback(lambda _: _waiting.pop(run_id))

    def _write(self, command: str, request: str, inputs: Mapping[str, Any]) -> None:
        events, redactor = list(self._run.events.follow()), self._run.events.redactor
        calls = [*self._calls, *self.in_flight.copy().values()]
        with writing, hold_forks():
            try:
                root = Span(command, "AGENT", self._started, redactor.data(inputs, _INPUT_CHARACTERS))
                grow(root, events, calls, redactor)
                with experiment(self._settings) as store:
                    store.write(self._run.id, redactor.text(request, _INPUT_CHARACTERS), root)
            except Exception as error:
                warn_once(f"A trace was not saved. {error}")


@atexit.register
def flush(run_id: str | None = None, seconds: float = FLUSH_SECONDS) -> None:
    """Wait until the trace of this run, or of every run that has ended, is written or given up."""
    if wait([written for id, written in _waiting.copy().items() if run_id in (None, id)], seconds).not_done:
        warn_once(f"MLflow has not taken every trace within {seconds:g} seconds.")


def _leave_traces_to_the_parent() -> None:
    global writing
    writing = threading.Lock()
    _waiting.clear()


os.register_at_fork(after_in_child=_leave_traces_to_the_parent)

"""Running a program over many inputs."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import Any

import dspy
import tenacity

from fleet_rlm.errors import ConfigurationError, QuotaError
from fleet_rlm.interpreter.arguments import check_count
from fleet_rlm.runs.dspy_private import input_keys
from fleet_rlm.runtime.journal import Journal
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.progress import progress_bar
from fleet_rlm.sandbox.tools import guard_model_calls
from fleet_rlm.threads import CancelScope, async_twin, cancellable, current_scope, spawn, wait_on

_CLAIM_SECONDS = 0.05


def run_batch(
    program: Callable[..., Any],
    inputs: Iterable[Mapping[str, Any] | dspy.Example],
    *,
    concurrency: int = 8,
    journal: StrPath | None = None,
    quota_seconds: float = 600,
    progress: bool = True,
) -> list[Any]:
    """Call `program(**item)` for each input. Returns each run's result, or its exception, in the inputs' order.

    Runs that are in the `journal` file, or that another batch on it is running, are not repeated. A run that meets a
    quota or a rate limit is tried again, until refusals have gone on for `quota_seconds` with no run ending.

    Resumed results are rebuilt without running constructors or validators, and a field added since takes its default.
    A part that cannot be rebuilt, such as a model that holds a lock, comes back as plain data, with a warning. A
    prediction loses its `history`. If a class is gone or has lost a field, a `ConfigurationError` takes the result's
    place. A result that cannot be stored, such as an open file, gets a warning and is run again. Journals in format 1
    name no classes: results follow the program's return annotation or signature, and nested keys of the inputs must
    keep their order.

    Runs in progress hold locks in the folder `<journal>.locks`. `progress` shows a bar if stderr is a terminal.
    """
    check_count("concurrency", concurrency)
    items = [_as_arguments(index, item) for index, item in enumerate(inputs)]
    record = Journal(Path(journal).expanduser(), program, items) if journal else None
    results = dict(record.finished) if record else {}
    with progress_bar(len(items), show=progress) as show:
        show("Running", len(results))

        def on_result(index: int, result: object) -> None:
            results[index] = result
            show("Running", len(results))

        waiting = deque((index, item) for index, item in enumerate(items) if index not in results)
        _Fleet(program, waiting, record, on_result, quota_seconds).run(min(concurrency, len(waiting)))
    return [results[index] for index in range(len(items))]


arun_batch = async_twin(run_batch)


class _Fleet:
    def __init__(
        self,
        program: Callable[..., Any],
        waiting: deque[tuple[int, Mapping[str, Any]]],
        journal: Journal | None,
        on_result: Callable[[int, object], None],
        quota_seconds: float,
    ) -> None:
        self._program = program
        self._waiting = waiting
        self._journal = journal
        self._on_result = on_result
        self._quota_seconds = quota_seconds
        self._room = threading.Condition()
        self._scope = CancelScope(current_scope())
        self._refused_since: float | None = None

    def run(self, threads: int) -> None:
        ended: SimpleQueue[BaseException | None] = SimpleQueue()
        try:
            with guard_model_calls(self._scope):
                for _ in range(threads):
                    spawn(self._work, self._scope).add_done_callback(lambda done: ended.put(done.exception()))
            for _ in range(threads):
                with cancellable(lambda: ended.put(None)):
                    if error := ended.get():
                        raise error
        except BaseException:
            self._scope.cancel()
            raise

    def _work(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((QuotaError, dspy.LMRateLimitError)),
            wait=tenacity.wait_random_exponential(0.5, min=0.1, max=min(30, self._quota_seconds / 4)),
            stop=self._is_out_of_patience,
            sleep=self._wait_for_room,
            reraise=True,
        )
        while True:
            self._scope.check()
            try:
                index, item = self._waiting.popleft()
            except IndexError:
                return
            with self._journal.claim(index) if self._journal else nullcontext(True) as is_ours:
                if not is_ours:  # Come back to it: the other batch may fail, or be killed.
                    self._waiting.append((index, item))
                    self._wait_for_room(_CLAIM_SECONDS)
                    continue
                result = self._result(index, item, retrying)
            self._on_result(index, result)
            if not isinstance(result, QuotaError | dspy.LMRateLimitError):
                with self._room:
                    self._refused_since = None
                    self._room.notify(0 if self._waiting else 1)  # Otherwise this thread uses the room itself.

    def _result(self, index: int, item: Mapping[str, Any], retrying: tenacity.Retrying) -> Any:
        if self._journal and index in self._journal.finished:
            return self._journal.finished[index]
        try:
            result = retrying(self._call, item)
        except Exception as error:
            return error
        if self._journal and not isinstance(result, Exception):
            self._journal.record(index, result)
        return result

    def _call(self, item: Mapping[str, Any]) -> Any:
        result = self._program(**item)
        # A loop for each run, since DSPy runs cells on it without awaiting them.
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    def _is_out_of_patience(self, _: tenacity.RetryCallState) -> bool:
        with self._room:
            self._refused_since = self._refused_since or monotonic()
            return monotonic() - self._refused_since > self._quota_seconds

    def _wait_for_room(self, seconds: float) -> None:
        self._scope.check()
        with self._room:
            wait_on(self._room, seconds)


def _as_arguments(index: int, item: object) -> Mapping[str, Any]:
    if isinstance(item, dspy.Example):
        return dict((item if input_keys(item) is None else item.inputs()).items())
    if not isinstance(item, Mapping):
        raise ConfigurationError(f"Input {index} must be a dict or a dspy.Example, not {type(item).__name__}.")
    return item

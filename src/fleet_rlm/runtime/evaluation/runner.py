"""`evaluate`: each question of a dataset through `ask`, side by side, and scored."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from fleet_rlm.errors import QuotaError
from fleet_rlm.interpreter.arguments import check_type
from fleet_rlm.interpreter.runtime import DaytonaSandboxRuntime
from fleet_rlm.observability import extras
from fleet_rlm.runs.budget import Budget, Usage, usage_from
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runtime.answers import is_no_answer
from fleet_rlm.runtime.ask import start_ask
from fleet_rlm.runtime.batch import run_batch
from fleet_rlm.runtime.evaluation.dataset import Dataset, Question, read_dataset
from fleet_rlm.runtime.evaluation.module import uncached_models
from fleet_rlm.runtime.evaluation.plain import TooLong, context_window, files_in, start_plain
from fleet_rlm.runtime.evaluation.report import Evaluation, Outcome
from fleet_rlm.runtime.evaluation.rewards import CitationReward, MatchReward
from fleet_rlm.runtime.evaluation.tracking import log_evaluation
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.provider import Provider


class _Failed(Exception):
    """Its argument is the record of the run. It is raised so that the journal does not take it for finished."""


def evaluate(
    dataset: StrPath | Dataset,
    *,
    compare: bool = False,
    context_tokens: int | None = None,
    tolerance: float = 0,
    concurrency: int = 4,
    journal: StrPath | None = None,
    budget: Budget | None = None,
    max_iters: int = 20,
    instructions: str | None = None,
    lm: Any = None,
    sub_lm: Any = None,
    provider: str | Provider = "auto",
) -> Evaluation:
    """Score `ask` on a dataset. The keywords are those of `ask`, or the options of `fleet-rlm eval --help`.

    CSV cells may be separated by commas, semicolons, tabs or `|`. A title row, blank rows and other columns are
    ignored, and headers can be in any case and order. In JSON lines, a torn last line is skipped with a warning.
    """
    check_type("budget", budget, Budget, "a Budget")
    dataset = dataset if isinstance(dataset, Dataset) else read_dataset(Path(dataset).expanduser())
    reward, limits = MatchReward(tolerance=tolerance), budget or Budget()
    lm, sub_lm = uncached_models(lm, sub_lm)
    window = (context_tokens or context_window(lm)) if compare else 0
    provider_name = DaytonaSandboxRuntime(provider=provider).provider.name
    provider = provider_name if isinstance(provider, str) else provider
    options: dict[str, Any] = {"max_iters": max_iters, "instructions": instructions, "provider": provider_name}
    models = [getattr(each, "model", "unnamed") for each in (lm, sub_lm)]

    def attempt(mode: str, question: str, files: _Files, output: str | None, setup: str) -> dict[str, Any]:
        if mode == "plain":
            running = start_plain(question, files.paths, output, lm, limits, window)
        else:
            given: dict[str, Any] = options | {"provider": provider}
            running = start_ask(question, *files.paths, output=output, budget=limits, lm=lm, sub_lm=sub_lm, **given)
        record: dict[str, Any] = {"run_id": running.id}

        def on_event(event: StreamEvent) -> None:
            if event.is_terminal:  # A run that fails has spent something too.
                record.update(usage=event.payload.get("usage"), seconds=event.payload.get("seconds"))

        try:
            result = running.result(on_event)
        except QuotaError:
            raise
        except TooLong as error:
            return record | {"status": "too_long", "problem": str(error)}
        except Exception as error:
            raise _Failed(record | {"status": "failed", "problem": str(error) or repr(error)}) from error
        record |= {name: to_jsonable_python(getattr(result, name)) for name in ("answer", "citations", "usage")}
        status = "stopped" if result.stopped_by else "answered"
        return record | {"status": status, "problem": result.stopped_by, "seconds": result.seconds}

    # The journal knows a run by these inputs, so they hold all that an answer depends on.
    model_options = [sorted(getattr(each, "kwargs", {}).items()) for each in (lm, sub_lm)]
    chosen = limits.model_dump(exclude_defaults=True)  # So that a limit of a later release leaves old journals good.
    setup = [models, chosen, [item for items in model_options for item in items if item[0] != "api_key"]]
    setups = {"rlm": repr([setup, options])} | ({"plain": repr([setup, window])} if compare else {})
    files = functools.cache(functools.partial(_Files, by_content=bool(journal)))
    runs = [(each, mode) for each in dataset.questions for mode in setups]
    inputs = [
        {"mode": mode, "question": q.question, "files": files(*q.paths), "output": q.output, "setup": setups[mode]}
        for q, mode in runs
    ]
    records = run_batch(attempt, inputs, concurrency=concurrency, journal=journal)
    outcomes = [_score(*run, record, reward) for run, record in zip(runs, records, strict=True)]
    evaluation = Evaluation(dataset.name, models[0], outcomes, dataset.skipped)
    if settings := extras.mlflow_settings():
        extras.attempt(lambda: log_evaluation(evaluation, settings))
    return evaluation


class _Files(list[tuple[str, bytes]]):
    """To the journal, files are their names and content, wherever they lie."""

    def __init__(self, *paths: str, by_content: bool) -> None:
        self.paths = paths
        if by_content:
            for path, name in files_in(paths):
                with path.open("rb") as file:
                    self.append((name, hashlib.file_digest(file, "sha256").digest()))


def _score(question: Question, mode: str, record: Any, reward: MatchReward) -> Outcome:
    if isinstance(record, _Failed):
        record = record.args[0]
    elif isinstance(record, Exception):  # It had no sandbox, and so called no model.
        record = {"status": "failed", "problem": str(record), "usage": vars(Usage()), "seconds": 0.0}
    if record["status"] == "stopped" and is_no_answer(record["answer"]):
        record = record | {"answer": None}
    prediction = dspy.Prediction(**record)
    scores = {"score": reward(vars(question), prediction), "citations": CitationReward()({}, prediction)}
    usage = usage_from(record["usage"])
    fields = record | scores | {"usage": usage}
    return Outcome(id=question.id, mode=mode, question=question.question, expected=question.answer, **fields)

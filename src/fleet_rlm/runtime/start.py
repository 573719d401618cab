"""The one way to start a run: with its budget, its log, and the services that are turned on."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fleet_rlm.hosts import absolute
from fleet_rlm.observability.extras import mlflow_settings, posthog_settings
from fleet_rlm.observability.runs import reporting
from fleet_rlm.runs.budget import TOTAL_METER, Budget, Meter
from fleet_rlm.runs.metered import MeteredLM
from fleet_rlm.runs.run import Run, current_run
from fleet_rlm.runs.runlog import default_folder
from fleet_rlm.runs.running import Running, T
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.workspace.repos import without_credentials


def start_run(
    work: Callable[[Run], T],
    *,
    command: str,
    request: str,
    inputs: Callable[[], Mapping[str, Any]],
    models: tuple[Any, Any],
    budget: Budget | None,
    runs_folder: StrPath | None = None,
    is_logged: bool = True,
    reply_seconds: float = 0,
) -> Running[T]:
    """Do `work` as a run of the planner and delegate in `models`.

    `inputs` gives those of the trace. It is called at the end, as a turn may be given its files on the way.
    """
    mlflow, posthog = mlflow_settings(), posthog_settings()
    folder = Path(runs_folder or default_folder()) if is_logged else None
    if caller := current_run():  # A tool has started it, so the caller's budget holds too, whatever the models.
        metered = {id(lm): lm if isinstance(lm, MeteredLM) else MeteredLM(lm, caller, "delegate") for lm in models}
        models = metered[id(models[0])], metered[id(models[1])]
    total = None if caller else TOTAL_METER.get()  # The caller counts these calls there already.
    run = Run(Meter(budget or Budget(), total), *models, folder=folder, reply_seconds=reply_seconds)

    def reported() -> T:
        with reporting(run, mlflow, posthog, command=command, request=request, inputs=inputs):
            return work(run)

    return Running(run, reported, command=command, request=request)


def question_inputs(
    question: str, paths: Iterable[StrPath], repo_url: StrPath | None, repo_ref: str | None, output: str | None = None
) -> dict[str, Any]:
    """All that is needed to ask the question again, from any folder."""
    return {
        "question": question,
        "paths": [absolute(path) for path in paths],
        "repo_url": repo_url and (os.path.abspath if os.path.isdir(repo_url) else without_credentials)(str(repo_url)),
        "repo_ref": repo_ref,
        "output": output,
    }

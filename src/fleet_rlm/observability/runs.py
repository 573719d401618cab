"""Reporting a run to the services that are turned on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dspy

from fleet_rlm.config.services import MlflowSettings, PostHogSettings
from fleet_rlm.observability.extras import attempt
from fleet_rlm.observability.mlflow_tracing import RunTracer
from fleet_rlm.observability.posthog_callback import PostHogCallback
from fleet_rlm.runs.run import Run

_AUTOLOG = ("mlflow.dspy.callback", "fleet_rlm.observability.mlflow_autolog")


@contextmanager
def reporting(
    run: Run,
    mlflow: MlflowSettings | None,
    posthog: PostHogSettings | None,
    *,
    command: str,
    request: str,
    inputs: Callable[[], Mapping[str, Any]],
) -> Iterator[None]:
    """Report the block's model calls, and when it ends the run's trace, to each service that has settings."""
    tracer = attempt(lambda: RunTracer(mlflow, run)) if mlflow else None
    analytics = attempt(lambda: PostHogCallback(posthog)) if posthog else None
    ours = [callback for callback in (tracer, analytics) if callback]
    # MLflow's autolog, or the callbacks of a run that this one is started in, would report all a second time.
    others = [
        callback
        for callback in dspy.settings.callbacks
        if type(callback) not in map(type, ours) and not (tracer and type(callback).__module__ in _AUTOLOG)
    ]
    try:
        with dspy.context(callbacks=[*others, *ours]):
            yield
    finally:
        if tracer:
            attempt(lambda: tracer.finish(command, request, inputs()))

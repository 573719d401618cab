"""The services over the life of a server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fleet_rlm.observability.extras import (
    attempt,
    load_mlflow,
    mlflow_settings,
    posthog_settings,
    warn_once,
)
from fleet_rlm.observability.mlflow_server import local_server
from fleet_rlm.observability.mlflow_tracing import flush
from fleet_rlm.observability.posthog_callback import PostHogCallback

_POSTHOG_FLUSH_SECONDS = 2


@contextmanager
def observability(*, is_local: bool) -> Iterator[None]:
    """Load what is turned on, so that no turn pays for it, and flush it at the end. Both ends block."""
    mlflow, posthog = mlflow_settings(), posthog_settings()
    with ExitStack() as started:
        if posthog and (analytics := attempt(lambda: PostHogCallback(posthog))):
            started.callback(analytics.client.flush, _POSTHOG_FLUSH_SECONDS)
        if mlflow:
            if mlflow.mlflow_auto_start and is_local:
                attempt(lambda: started.enter_context(local_server(mlflow)))
            elif mlflow.mlflow_auto_start:
                warn_once("MLFLOW_AUTO_START is for local mode only, as that MLflow server has no login.")
            attempt(load_mlflow)
        started.callback(flush)
        yield

"""Loading a service's package, and saying once why a service cannot work."""

import functools
import logging
import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

from fleet_rlm.config.services import MlflowSettings, PostHogSettings
from fleet_rlm.errors import ConfigurationError

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Left alone, MLflow reports its use to its makers, downloads a price list, and prints advice for coding agents.
QUIET_MLFLOW = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_DISABLE_AGENT_HINT": "1"}


def require(extra: str) -> None:
    """Raise `ConfigurationError` unless the package of this extra is installed."""
    if not find_spec(extra):
        raise ConfigurationError(f'{extra} is not installed. In a clone, run: pip install ".[{extra}]"')


def load_mlflow() -> Any:
    """Import MLflow, with its own reporting turned off."""
    require("mlflow")
    for name, value in QUIET_MLFLOW.items():
        os.environ.setdefault(name, value)
    return import_module("mlflow")


def mlflow_settings() -> MlflowSettings | None:
    """`None` if MLflow is off. A bad value turns it off, with a warning."""
    settings = attempt(MlflowSettings.load)
    return settings if settings and settings.mlflow_enabled else None


def posthog_settings() -> PostHogSettings | None:
    """`None` if PostHog is off. A bad value turns it off, with a warning."""
    settings = attempt(PostHogSettings.load)
    return settings if settings and settings.posthog_enabled else None


def attempt(function: Callable[[], T]) -> T | None:
    """A service that fails costs a warning, never the work that it watches."""
    try:
        return function()
    except Exception as error:
        warn_once(str(error))
        return None


@functools.lru_cache(maxsize=32)
def warn_once(message: str) -> None:
    """Log a warning, unless it was logged lately."""
    logger.warning("%s", message)

"""Users patch `AsyncDaytona` here, and the Daytona provider reads it here when it builds a client."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daytona import AsyncDaytona as AsyncDaytona

    from fleet_rlm.interpreter.interpreter import DaytonaInterpreter as DaytonaInterpreter


def __getattr__(name: str) -> Any:
    """Each is loaded on first use: the SDK takes a second to import."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module("daytona" if name == "AsyncDaytona" else "fleet_rlm.interpreter.interpreter"), name)

"""Test code that uses fleet-rlm, with no account, model or network."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fleet_rlm.testing.contract import ProviderContract
    from fleet_rlm.testing.emulator import Emulator
    from fleet_rlm.testing.mock_daytona import MockAsyncDaytona
    from fleet_rlm.testing.scripted import ScriptedLM, ScriptedServer, cut_off, rate_limit, refuse, say, use_tool

__all__ = [
    "Emulator",
    "MockAsyncDaytona",
    "ProviderContract",
    "ScriptedLM",
    "ScriptedServer",
    "cut_off",
    "rate_limit",
    "refuse",
    "say",
    "use_tool",
]

_MODULES = dict.fromkeys(__all__, "scripted") | {
    "ProviderContract": "contract",
    "Emulator": "emulator",
    "MockAsyncDaytona": "mock_daytona",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        if name == "ProviderContract":  # so that a failure shows its values
            importlib.import_module("pytest").register_assert_rewrite(f"{__name__}.contract")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("aiohttp", "pytest"):
            raise
        message = f'{name} needs the `testing` extra: run `pip install ".[testing]"` in a clone of fleet-rlm.'
        raise ModuleNotFoundError(message, name=error.name) from None

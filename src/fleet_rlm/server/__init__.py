"""The workbench: HTTP, WebSocket, the web page and MCP. It needs the `server` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fleet_rlm.server.app import create_app
    from fleet_rlm.server.config import MCPRuntimeConfig, ServerRuntimeConfig

__all__ = ["MCPRuntimeConfig", "ServerRuntimeConfig", "create_app"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{'app' if name == 'create_app' else 'config'}"), name)
    except ModuleNotFoundError as error:
        error.add_note(f'{name} needs the extra server. In a clone, run: pip install ".[server]"')
        raise

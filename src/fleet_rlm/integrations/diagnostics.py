"""What works on this machine, and what to do about the rest."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.config import Settings, load_settings
from fleet_rlm.integrations.providers.daytona.interpreter import DaytonaInterpreter
from fleet_rlm.integrations.providers.daytona.runtime import choose_provider

_EXTRAS = {
    "documents": "markitdown",
    "mcp": "mcp",
    "mlflow": "mlflow",
    "postgres": "psycopg",
    "posthog": "posthog",
    "server": "fastapi",
    "testing": "aiohttp",
    "v0": "daytona_sdk",
}


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "missing", "failed"]
    """What is `missing` is optional; what has `failed` keeps code from running."""
    detail: str
    remedy: str = ""


def diagnose() -> list[Finding]:
    try:
        settings = load_settings()
        provider = settings.resolve_provider()
    except CodeInterpreterError as error:
        return [Finding("settings", "failed", str(error))]
    extras = [_extra(name, module) for name, module in _EXTRAS.items()]
    return [_provider(provider), _confinement(needed=provider == "offline"), _model(settings), _git(), *extras]


def _provider(name: str) -> Finding:
    if name == "offline":
        return Finding("provider", "ok", "offline: code runs on this machine", "Set DAYTONA_API_KEY to use Daytona.")
    try:
        count = len(choose_provider(name).list_sandboxes())
    except CodeInterpreterError as error:
        return Finding("provider", "failed", f"{name}: {error}")
    return Finding("provider", "ok", f"{name}: the key works; {count} of our sandboxes exist")


def _confinement(*, needed: bool) -> Finding:
    try:
        with DaytonaInterpreter(provider="offline", timeout=30) as interpreter:
            isolation = interpreter.session.isolation
    except CodeInterpreterError as error:
        return Finding("confinement", "failed" if needed else "missing", str(error))
    if isolation == "none":
        remedy = "Use Daytona, or a Linux kernel with Landlock (5.13 or later)."
        return Finding("confinement", "missing", "none: offline code runs unconfined, as you allowed", remedy)
    return Finding("confinement", "ok", isolation)


def _model(settings: Settings) -> Finding:
    try:
        lm = settings.planner_lm()
    except CodeInterpreterError as error:
        return Finding("model", "failed", str(error))
    if lm is None:
        remedy = "Set DSPY_LM_MODEL (such as openai/gpt-5-mini) and its key; for a local server, DSPY_LM_API_BASE too."
        return Finding("model", "missing", "none is set", remedy)
    return Finding("model", "ok", f"{lm.model} (not called)")


def _git() -> Finding:
    if path := shutil.which("git"):
        return Finding("git", "ok", path)
    return Finding("git", "missing", "not installed", "Install git 2.31 or later to work on repos.")


def _extra(name: str, module: str) -> Finding:
    if find_spec(module):
        return Finding(f"extra {name}", "ok", "installed")
    return Finding(f"extra {name}", "missing", "not installed", f'In a clone, run: pip install ".[{name}]"')

"""What works on this machine, and what to do about the rest."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

import dspy
from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.config import Settings, load_settings
from fleet_rlm.errors import ModelError
from fleet_rlm.integrations.providers.daytona.interpreter import DaytonaInterpreter
from fleet_rlm.integrations.providers.daytona.runtime import choose_provider
from fleet_rlm.rlm.models import choose_models, cleaned, explain
from fleet_rlm.rlm.redaction import Redactor
from fleet_rlm.sandbox.spec import SandboxSpec

_MODEL_SECONDS = 60
_SANDBOX_SECONDS = 180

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


def diagnose(provider: str = "auto", lm: Any = None) -> list[Finding]:
    try:
        settings = load_settings(provider=None if provider == "auto" else provider)
        provider = settings.resolve_provider()
    except CodeInterpreterError as error:
        return [Finding("settings", "failed", str(error))]
    extras = [_extra(name, module) for name, module in _EXTRAS.items()]
    return [_provider(provider), _confinement(needed=provider == "offline"), _model(settings, lm), _git(), *extras]


def try_models(lm: Any = None, sub_lm: Any = None) -> str:
    """Call the planner, and the delegate if it is another. Raises `ModelError` or `ConfigurationError`."""
    planner, delegate = choose_models(lm, sub_lm)
    models = [planner] if delegate is planner else [planner, delegate]
    for model in models:
        limit = {"timeout": _MODEL_SECONDS} if isinstance(model.engine, str) else {}  # A custom engine has its own.
        try:
            with dspy.context(disable_history=True):  # From the cache, a dead server would answer too.
                model.copy(cache=False, num_retries=0, **limit)("Reply with the one word: ready")
        except dspy.LMError as error:
            raise ModelError(
                f"{model.model}: {explain(cleaned(error, Redactor([model.kwargs.get('api_key')])))}"
            ) from None
    return f"{' and '.join(model.model for model in models)} answered."


def try_sandbox(provider: str = "auto", spec: SandboxSpec | None = None) -> str:
    """Start a sandbox, run a cell and delete it."""
    with DaytonaInterpreter(provider=provider, sandbox_spec=spec, timeout=_SANDBOX_SECONDS) as interpreter:
        python = interpreter.execute("import platform; print(platform.python_version())").strip()[:20]
        return f"A sandbox on {interpreter.provider} ran Python {python}."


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


def _model(settings: Settings, lm: Any) -> Finding:
    try:
        lm = lm or settings.planner_lm()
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

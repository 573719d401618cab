"""What is set up, changing it, and trying it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Annotated, Literal

from dspy.primitives.code_interpreter import CodeInterpreterError
from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from fleet_rlm.config.concern import Concern
from fleet_rlm.config.lms import EXAMPLE_MODEL
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.config.providers import DaytonaSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.diagnostics import Finding, diagnose, try_models, try_sandbox
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.providers.automatic import provider_name
from fleet_rlm.runs.models import choose_models
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.server import settings_file
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.services import Caller
from fleet_rlm.threads import in_thread
from fleet_rlm.workspace.repos import without_credentials

router = APIRouter(prefix="/runtime", tags=["runtime"])


class Status(BaseModel):
    """`ready` says that a model is set and no finding has failed."""

    ready: bool
    mode: Literal["local", "shared"]
    version: str
    provider: str | None
    model: str | None
    roots: list[str]
    findings: list[Finding]
    failed_tests: list[str]
    """What the last test of the model or the sandbox said, if it failed and the settings are as they were."""


class Settings(BaseModel):
    """What the page's settings form shows."""

    editable: bool
    settings: list[settings_file.Setting]
    example_model: str = EXAMPLE_MODEL
    files: dict[settings_file.Place, Path | None] = {}
    """Where each file is. A shared server does not say."""


class SettingsChange(BaseModel):
    """New values, by the variable's name."""

    model_config = ConfigDict(extra="forbid")

    updates: dict[str, Annotated[str, Field(max_length=4096)] | None] = Field(examples=[{"DSPY_LM_MAX_TOKENS": "8000"}])
    save_to: settings_file.Place = "env"


class ChangedSettings(Settings):
    """`overridden` has the changed names for which something of higher precedence still decides."""

    overridden: list[str]


class Equipment(BaseModel):
    """What a sandbox is. `added` is what the server asks for, and `packages` the names of those installed."""

    provider: str
    isolation: str
    python: str
    added: list[str]
    packages: list[str]


class Trial(BaseModel):
    """How a try of the model or the sandbox went."""

    ok: bool
    detail: str
    seconds: float


@router.get("/status")
async def status(caller: CurrentCaller, request: Request) -> Status:
    """What is missing, and what to do about it. It calls no model."""
    config = caller.config

    def look() -> Status:
        findings, provider, model = diagnose(config.provider, config.lm), None, None
        with suppress(ConfigurationError):  # The findings tell of it.
            model = choose_models(config.lm, config.sub_lm)[0].model
        with suppress(ConfigurationError):
            provider = provider_name(config.provider)
        return Status(
            ready=bool(model) and all(finding.status != "failed" for finding in findings),
            mode="shared" if config.is_shared else "local",
            version=request.app.version,
            provider=provider,
            model=model,
            roots=list(map(str, config.roots)),
            findings=findings,
            failed_tests=_failed_trials(caller),
        )

    return await caller.in_thread(look)


@router.get("/settings")
async def read_settings(caller: CurrentCaller) -> Settings:
    """The settings, with keys masked."""
    return await in_thread(lambda: _settings(editable=not caller.config.is_shared))


@router.patch("/settings")
async def change_settings(caller: CurrentCaller, body: SettingsChange) -> ChangedSettings:
    """Save to `.env` or with the user's data, in local mode only. `null` removes a setting."""
    if caller.config.is_shared:
        raise ApiError(403, "read_only", "A shared server's settings are changed only where it runs.")
    overridden = await in_thread(lambda: settings_file.change(body.updates, body.save_to))
    if any(not name.startswith("DSPY_") for name in body.updates.keys() - overridden):
        caller.services.sandboxes.release(caller.identity)  # It would go on showing the old provider's volume.
    return ChangedSettings(**dict(await in_thread(lambda: _settings(editable=True))), overridden=overridden)


@router.get("/sandbox")
async def read_sandbox(caller: CurrentCaller) -> Equipment:
    """From the caller's own sandbox, which is started if need be."""

    def describe(session: DaytonaSandboxSession) -> Equipment:
        greeting = session.driver.greeting
        return Equipment(
            provider=session.provider,
            isolation=session.isolation,
            python=greeting.python[:20].encode(errors="replace").decode(),
            added=_packages(caller.config.sandbox_spec),
            packages=sorted(greeting.packages or ()),
        )

    return await caller.in_sandbox(describe)


@router.post("/tests/lm")
async def try_lm(caller: CurrentCaller) -> Trial:
    """One short call of the planner, made as a turn makes it, and one of the delegate if it is another model."""
    return await _trial(caller, ModelSettings, lambda: try_models(caller.config.lm, caller.config.sub_lm))


@router.post("/tests/daytona")
async def try_daytona(caller: CurrentCaller) -> Trial:
    """Start a sandbox on the provider in use, run a cell and delete it."""
    return await _trial(
        caller, DaytonaSettings, lambda: try_sandbox(caller.config.provider, caller.config.sandbox_spec)
    )


def _settings(*, editable: bool) -> Settings:
    return Settings(editable=editable, settings=settings_file.show(), files=settings_file.paths() if editable else {})


def _packages(spec: SandboxSpec | None) -> list[str]:
    """A requirement may be a URL with a password, or a folder, whose place a shared server keeps to itself."""
    packages = spec.packages if spec else ()
    return [Path(name).name if Path(name).is_absolute() else without_credentials(name) for name in packages]


async def _trial(caller: Caller, concern: type[Concern], attempt: Callable[[], str]) -> Trial:
    tested = await in_thread(lambda: _current(concern))
    started = monotonic()
    try:
        ok, detail = True, await caller.in_thread(attempt)
    except CodeInterpreterError as error:
        ok, detail = False, str(error)
    caller.services.trials[concern] = tested, None if ok else detail
    return Trial(ok=ok, detail=detail, seconds=round(monotonic() - started, 3))


def _failed_trials(caller: Caller) -> list[str]:
    """Why each last test failed, unless its settings have changed since."""
    last = list(caller.services.trials.items())
    return [failure for concern, (tested, failure) in last if failure and tested and tested == _current(concern)]


def _current(concern: type[Concern]) -> Concern | None:
    try:
        return concern.load()
    except ConfigurationError:  # The status has a finding for that.
        return None

"""What is set up, changing it, and trying it."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated, Literal

from dspy.primitives.code_interpreter import CodeInterpreterError
from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from fleet_rlm.config.lms import EXAMPLE_MODEL
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.diagnostics import Finding, diagnose, try_models, try_sandbox
from fleet_rlm.providers.automatic import provider_name
from fleet_rlm.runs.models import choose_models
from fleet_rlm.server import settings_file
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.services import Caller
from fleet_rlm.threads import in_thread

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


class Settings(BaseModel):
    """What the page's settings form shows."""

    editable: bool
    settings: list[settings_file.Setting]
    example_model: str = EXAMPLE_MODEL


class SettingsChange(BaseModel):
    """New values, by the variable's name."""

    model_config = ConfigDict(extra="forbid")

    updates: dict[str, Annotated[str, Field(max_length=4096)] | None] = Field(examples=[{"DSPY_LM_MAX_TOKENS": "8000"}])


class ChangedSettings(Settings):
    """`overridden` has the changed names for which the environment still decides."""

    overridden: list[str]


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
        )

    return await caller.in_thread(look)


@router.get("/settings")
async def read_settings(caller: CurrentCaller) -> Settings:
    """The settings, with keys masked."""
    return Settings(editable=not caller.config.is_shared, settings=await in_thread(settings_file.show))


@router.patch("/settings")
async def change_settings(caller: CurrentCaller, body: SettingsChange) -> ChangedSettings:
    """Save to `.env`, in local mode only. `null` removes a setting."""
    if caller.config.is_shared:
        raise ApiError(403, "read_only", "A shared server's settings are changed only where it runs.")
    overridden = await in_thread(lambda: settings_file.change(body.updates))
    if any(not name.startswith("DSPY_") for name in body.updates.keys() - overridden):
        caller.services.sandboxes.release(caller.identity)  # It would go on showing the old provider's volume.
    return ChangedSettings(editable=True, settings=await in_thread(settings_file.show), overridden=overridden)


@router.post("/tests/lm")
async def try_lm(caller: CurrentCaller) -> Trial:
    """One short call of the planner, made as a turn makes it, and one of the delegate if it is another model."""
    return await _trial(caller, lambda: try_models(caller.config.lm, caller.config.sub_lm))


@router.post("/tests/daytona")
async def try_daytona(caller: CurrentCaller) -> Trial:
    """Start a sandbox on the provider in use, run a cell and delete it."""
    return await _trial(caller, lambda: try_sandbox(caller.config.provider, caller.config.sandbox_spec))


async def _trial(caller: Caller, attempt: Callable[[], str]) -> Trial:
    started = monotonic()
    try:
        ok, detail = True, await caller.in_thread(attempt)
    except CodeInterpreterError as error:
        ok, detail = False, str(error)
    return Trial(ok=ok, detail=detail, seconds=round(monotonic() - started, 3))

"""What is set up, changing it, and trying it."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated, Literal

from dspy.primitives.code_interpreter import CodeInterpreterError
from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from fleet_rlm.config.lms import EXAMPLE_MODEL
from fleet_rlm.config.providers import resolve_provider
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.diagnostics import Finding, diagnose, try_models, try_sandbox
from fleet_rlm.runs.models import choose_models
from fleet_rlm.server import settings_file
from fleet_rlm.server.auth import CurrentUser, Identity
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.work import Work
from fleet_rlm.threads import in_thread

router = APIRouter(prefix="/runtime", tags=["runtime"])


class Status(BaseModel):
    ready: bool
    mode: Literal["local", "shared"]
    version: str
    provider: str | None
    model: str | None
    roots: list[str]
    findings: list[Finding]


class Settings(BaseModel):
    editable: bool
    settings: list[settings_file.Setting]
    example_model: str = EXAMPLE_MODEL


class SettingsChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    updates: dict[str, Annotated[str, Field(max_length=4096)] | None] = Field(examples=[{"DSPY_LM_MAX_TOKENS": "8000"}])


class ChangedSettings(Settings):
    overridden: list[str]


class Trial(BaseModel):
    ok: bool
    detail: str
    seconds: float


@router.get("/status")
async def status(user: CurrentUser, request: Request) -> Status:
    """What is missing, and what to do about it. It calls no model."""
    config: ServerRuntimeConfig = request.app.state.config
    work: Work = request.app.state.work

    def look() -> Status:
        findings, provider, model = diagnose(config.provider, config.lm), None, None
        with suppress(ConfigurationError):  # The findings tell of it.
            model = choose_models(config.lm, config.sub_lm)[0].model
        with suppress(ConfigurationError):
            provider = resolve_provider(config.provider)
        return Status(
            ready=bool(model) and all(finding.status != "failed" for finding in findings),
            mode="shared" if config.is_shared else "local",
            version=request.app.version,
            provider=provider,
            model=model,
            roots=list(map(str, config.roots)),
            findings=findings,
        )

    return await work.run(user, lambda: in_thread(look))


@router.get("/settings")
async def read_settings(user: CurrentUser, request: Request) -> Settings:
    return Settings(editable=not request.app.state.config.is_shared, settings=await in_thread(settings_file.show))


@router.patch("/settings")
async def change_settings(user: CurrentUser, request: Request, body: SettingsChange) -> ChangedSettings:
    """Save to `.env`, in local mode only. `null` removes a setting."""
    if request.app.state.config.is_shared:
        raise ApiError(403, "read_only", "A shared server's settings are changed only where it runs.")
    overridden = await in_thread(lambda: settings_file.change(body.updates))
    if any(not name.startswith("DSPY_") for name in body.updates.keys() - overridden):
        request.app.state.sandboxes.release(user)  # It would go on showing the old provider's volume.
    return ChangedSettings(editable=True, settings=await in_thread(settings_file.show), overridden=overridden)


@router.post("/tests/lm")
async def try_lm(user: CurrentUser, request: Request) -> Trial:
    """One short call of the planner, made as a turn makes it, and one of the delegate if it is another model."""
    config: ServerRuntimeConfig = request.app.state.config
    return await _trial(request.app.state.work, user, lambda: try_models(config.lm, config.sub_lm))


@router.post("/tests/daytona")
async def try_daytona(user: CurrentUser, request: Request) -> Trial:
    """Start a sandbox on the provider in use, run a cell and delete it."""
    config: ServerRuntimeConfig = request.app.state.config
    return await _trial(request.app.state.work, user, lambda: try_sandbox(config.provider, config.sandbox_spec))


async def _trial(work: Work, user: Identity, attempt: Callable[[], str]) -> Trial:
    started = monotonic()
    try:
        ok, detail = True, await work.run(user, lambda: in_thread(attempt))
    except CodeInterpreterError as error:
        ok, detail = False, str(error)
    return Trial(ok=ok, detail=detail, seconds=round(monotonic() - started, 3))

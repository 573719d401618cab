"""Feedback on a run, which lands on its MLflow trace."""

import logging

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.observability.extras import mlflow_settings
from fleet_rlm.observability.mlflow_feedback import TEXT_CHARACTERS, log_feedback
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.routes import CurrentCaller

logger = logging.getLogger(__name__)
router = APIRouter(prefix="/traces", tags=["traces"])


class Tracing(BaseModel):
    """Whether runs are traced in MLflow."""

    enabled: bool


class Feedback(BaseModel):
    """Whether a run's answer was good, and what it should have been."""

    model_config = ConfigDict(extra="forbid")

    run_id: str = Field(pattern=r"^[0-9A-Za-z-]{1,64}$")
    good: StrictBool
    comment: str | None = Field(None, max_length=TEXT_CHARACTERS)
    expected: str | None = Field(None, max_length=TEXT_CHARACTERS)


class Saved(BaseModel):
    """The trace that has the feedback."""

    trace_id: str


@router.get("/status")
async def tracing_status(caller: CurrentCaller) -> Tracing:
    """Whether feedback can be given."""
    return Tracing(enabled=bool(mlflow_settings()))


@router.post("/feedback")
async def give_feedback(caller: CurrentCaller, feedback: Feedback) -> Saved:
    """It replaces the caller's earlier feedback on this run. In local mode, every run is the caller's."""
    if not MlflowSettings.load().mlflow_enabled:
        raise ApiError(409, "mlflow_off", "Feedback is kept in MLflow, which is off. Set MLFLOW_ENABLED=1.")

    def give() -> str | None:
        if caller.config.is_shared and not caller.run_log(feedback.run_id).path.exists():
            raise ApiError(404, "not_found", "You have no such run.")
        return log_feedback(**feedback.model_dump(), user=f"{caller.identity.tenant}/{caller.identity.user}")

    try:
        trace_id = await caller.in_thread(give)
    except ConfigurationError as error:
        logger.warning("%s", error)
        raise ApiError(503, "mlflow_unavailable", "MLflow cannot be used just now. The log has the cause.") from None
    if not trace_id:
        raise ApiError(404, "not_found", "This run has no trace: it has not ended, or MLflow was off or down.")
    return Saved(trace_id=trace_id)

"""Probes, which need no login and so tell nothing else."""

import logging
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from fleet_rlm.server.errors import ApiError

logger = logging.getLogger(__name__)
router = APIRouter(tags=["health"])


class Health(BaseModel):
    """A probe's answer."""

    status: Literal["ok"]


@router.get("/health")
async def health() -> Health:
    """The process answers."""
    return Health(status="ok")


@router.get("/ready")
async def ready(request: Request) -> Health:
    """The database answers too. A missing model does not count, as the page is where one is set."""
    try:
        await request.app.state.services.conversations.store.ping()
    except Exception as error:
        logger.warning("Not ready: %s", error)
        raise ApiError(503, "not_ready", "The server is not ready. Its log has the cause.") from None
    return Health(status="ok")

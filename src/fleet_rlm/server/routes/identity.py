"""Who the server takes the caller for."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from fleet_rlm.server.auth import CurrentUser

router = APIRouter(prefix="/auth", tags=["auth"])


class Me(BaseModel):
    tenant: str
    user: str
    mode: Literal["local", "shared"]


@router.get("/me")
async def me(user: CurrentUser, request: Request) -> Me:
    return Me(tenant=user.tenant, user=user.user, mode="shared" if request.app.state.config.is_shared else "local")

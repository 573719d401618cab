"""Who the server takes the caller for."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from fleet_rlm.server.routes import CurrentCaller

router = APIRouter(prefix="/auth", tags=["auth"])


class Me(BaseModel):
    """The caller, and whether the server has other users."""

    tenant: str
    user: str
    mode: Literal["local", "shared"]


@router.get("/me")
async def me(caller: CurrentCaller) -> Me:
    """Who the token says that the caller is."""
    user = caller.identity
    return Me(tenant=user.tenant, user=user.user, mode="shared" if caller.config.is_shared else "local")

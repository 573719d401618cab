"""The routes under `/api/v1`. One that has a parameter of the type `CurrentCaller` gets the user and the services."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from fleet_rlm.server.services import Caller


async def _caller(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Caller:
    """`Gate` has found the identity. The dependency here only documents the scheme."""
    return Caller(request.app.state.config, request.state.identity, request.app.state.services)


CurrentCaller = Annotated[Caller, Depends(_caller)]

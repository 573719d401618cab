"""The one shape of an error: `{"code": ..., "message": ...}`."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from dspy.primitives.code_interpreter import CodeInterpreterError
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from fleet_rlm.config.reasons import reason
from fleet_rlm.errors import ConfigurationError, ModelError

M = TypeVar("M", bound=BaseModel)

_MESSAGE_CHARACTERS = 2000


class ErrorBody(BaseModel):
    """`code` is for programs, and `message` for people."""

    code: str
    message: str


class ApiError(HTTPException):
    """A refusal or a failure that the client may be told of, over HTTP, the socket or MCP."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        # It may quote the request, which can be long or hold a lone surrogate.
        self.message = message[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()
        self.status, self.code = status, code
        super().__init__(status, self.message, headers)

    def __str__(self) -> str:
        return self.message

    def response(self) -> JSONResponse:
        """As an answer over HTTP."""
        return JSONResponse({"code": self.code, "message": self.message}, self.status, self.headers)


def as_api_error(error: BaseException) -> ApiError:
    """What a client may be told of any exception."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail, error.headers)
        case RequestValidationError():  # Not its own text, which quotes the input, and that may be a key.
            problems = (f"{'.'.join(map(str, item['loc']))}: {reason(item)}" for item in error.errors())
            return ApiError(422, "invalid_request", "; ".join(problems))
        case ConfigurationError():
            return ApiError(400, "bad_configuration", str(error))
        case ModelError():
            return ApiError(502, "model_failed", str(error))
        case CodeInterpreterError():
            return ApiError(502, "sandbox_failed", str(error))
    return ApiError(500, "internal_error", "The server failed. Its log has the cause.")


def checked(model: type[M], data: Mapping[str, Any]) -> M:
    """For what a client sent by another way than a route, which FastAPI checks."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise as_api_error(RequestValidationError(error.errors())) from None


def handle_errors(app: FastAPI) -> None:
    """Have the app answer every exception in this shape."""

    async def respond(_: Request, error: Exception) -> JSONResponse:
        return as_api_error(error).response()

    for kind in HTTPException, RequestValidationError, CodeInterpreterError, Exception:
        app.add_exception_handler(kind, respond)

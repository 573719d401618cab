"""What `detach` gives and `attach` takes: JSON that holds no secret."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from fleet_rlm.errors import ConfigurationError


class Handle(BaseModel):
    version: Literal[1] = 1
    provider: str
    address: dict[str, Any]
    limits: dict[str, Any]
    commit: str | None
    context: list[str]
    volume_path: str | None
    worker: str | None = Field(pattern=r"^[0-9a-f]+$")

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise ConfigurationError("This is not a handle from detach(), in format version 1.") from None

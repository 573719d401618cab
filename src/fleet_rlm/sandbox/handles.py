"""What `detach` gives and `attach` takes: JSON that holds no secret."""

import json
from typing import Any, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.stored import refuse_newer

FORMAT_VERSION = 1
"""It covers the driver's protocol too, as the sandbox keeps the driver that it was started with."""


class Handle(BaseModel):
    """Where a detached sandbox is, and what its session knew."""

    version: PositiveInt = FORMAT_VERSION
    provider: str
    address: dict[str, Any]
    limits: dict[str, Any]
    commit: str | None
    has_tree: bool = False
    context: list[str]
    volume_path: str | None
    worker: str | None = Field(pattern=r"^[0-9a-f]+$")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ConfigurationError` for other text, and for a newer version's handle."""
        try:
            stored = json.loads(text)
        except (TypeError, ValueError, RecursionError):
            stored = None
        refuse_newer(stored, FORMAT_VERSION, "This handle")
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise ConfigurationError("This is not a handle from detach().") from None

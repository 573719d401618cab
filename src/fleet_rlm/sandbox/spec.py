"""What a user can ask of a sandbox."""

import os
import re
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.hosts import absolute, is_legible


class Options(BaseModel):
    """Frozen options, for which a bad value is a `ConfigurationError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            problems = "; ".join(": ".join([*map(str, item["loc"][:1]), item["msg"]]) for item in error.errors())
            raise ConfigurationError(f"Bad {type(self).__name__}: {problems}") from None


class SandboxSpec(Options):
    """The machine to run on. `None` leaves a choice to the provider, which refuses what it cannot do."""

    image: str | None = None
    """A registry reference, such as `python:3.12`."""
    snapshot: str | None = None
    """The name of an image that is already built or registered."""
    packages: tuple[str, ...] = ()
    """pip requirements and paths of local projects to add. They are built at first use, and kept."""
    python: str | None = None
    """The path of an existing environment, or of its interpreter. Offline only."""
    cpu: PositiveFloat | None = None
    memory_mib: PositiveInt | None = None
    disk_mib: PositiveInt | None = None
    file_size_mib: PositiveInt | None = None
    """The largest file that code may write. Offline only."""
    env: dict[str, str] = {}
    labels: dict[str, str] = {}
    network: bool | tuple[str, ...] | None = None
    """`False` closes the network; domains and CIDR ranges are an allow-list."""
    lease_seconds: PositiveInt = 600
    """How long a Daytona sandbox outlives a host that died."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A spec that an earlier version pickled lacks the newer fields."""
        super().__setstate__(state | {"__dict__": vars(SandboxSpec()) | state["__dict__"]})

    @field_validator("packages", mode="before")
    @classmethod
    def _requirements_or_paths(cls, packages: object) -> object:
        if not isinstance(packages, list | tuple):
            raise ValueError("give a list of requirements or paths")
        return tuple(map(_requirement_or_path, packages))

    @field_validator("python", mode="before")
    @classmethod
    def _as_text(cls, python: object) -> object:
        return os.fspath(python) if isinstance(python, os.PathLike) else python

    @field_validator("env")
    @classmethod
    def _can_be_set(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"{name.partition('=')[0]!r} needs a name without '=', and no NUL in name or value")
        return env

    @field_validator("network")
    @classmethod
    def _one_address_each(cls, network: bool | tuple[str, ...] | None) -> bool | tuple[str, ...] | None:
        """daytona-v0 joins them with commas, and would take an empty result for no restriction."""
        for entry in network if isinstance(network, tuple) else ():
            if not re.fullmatch(r"[^\s,]+", entry):
                raise ValueError(f"each entry is one domain or CIDR range, not {entry!r}")
        return network

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.image and self.snapshot:
            raise ValueError("give image or snapshot, not both")
        if self.python and (self.image or self.snapshot or self.packages):
            raise ValueError("python is used as it is, so give no image, snapshot or packages with it")
        if self.snapshot and self.packages:
            raise ValueError("a snapshot is used as it is, so give snapshot or packages, not both")
        return self


def _requirement_or_path(package: object) -> str:
    """A path is made absolute, which is how it is told from a requirement later."""
    text = os.fspath(package) if isinstance(package, os.PathLike) else package
    if not isinstance(text, str) or text.strip()[:1] in ("", "-") or not is_legible(text):
        raise ValueError(f"each is a requirement such as numpy>=2 or a path, never an option: not {package!r}")
    if isinstance(package, os.PathLike) or re.match(r"[.~/]|[\w. -]+/|[A-Za-z]:\\", text):
        return absolute(text)
    if re.search(r"(^|[@+])\s*file:", text, re.IGNORECASE):
        raise ValueError(f"give a local project by its path, not as {text!r}")
    return text.strip()


class Limits(Options):
    """Bounds on what passes between the host and a sandbox."""

    output_bytes: PositiveInt = 2 * 2**20
    """Kept of each of a cell's stdout and stderr: half from the start, half from the end."""
    value_bytes: PositiveInt = 2 * 2**30
    value_depth: PositiveInt = 200
    artifact_bytes: PositiveInt = 256 * 2**20
    """Of the files that come back from one cell."""
    download_bytes: PositiveInt = 16 * 2**30
    tool_calls: PositiveInt = 256
    """Host tool calls in flight at once."""
    outage_seconds: PositiveFloat = 60
    """How long a sandbox may be out of reach before it counts as lost."""

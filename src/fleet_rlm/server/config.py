"""What a server is started with. What is not given comes from the settings."""

import re
import secrets
import tempfile
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from fleet_rlm.config import Settings
from fleet_rlm.config.env_file import find_env_file
from fleet_rlm.config.services import ServerSettings
from fleet_rlm.config.storage import StorageSettings
from fleet_rlm.runs.budget import Budget
from fleet_rlm.sandbox.spec import Options, SandboxSpec

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SECRET_CHARACTERS = 32
_SECRET_VARIETY = 10
_GB = 10**9

_RealPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


def _is_shared(fields: dict[str, Any]) -> bool:
    return bool(fields.get("jwt_secret") or fields.get("jwks_url"))


class MCPRuntimeConfig(Options):
    """All that MCP over stdio needs. The HTTP server needs this and more."""

    _concern: ClassVar[type[StorageSettings]] = StorageSettings

    home: _RealPath
    """The data folder."""
    database_url: str | None = Field(None, repr=False)
    """`None` is SQLite in the data folder."""
    roots: tuple[_RealPath, ...] = ()
    """The folders of this machine that users may name."""
    lm: Any = Field(None, repr=False)
    sub_lm: Any = Field(None, repr=False)
    """With `None` here and `auto` below, the settings decide at each use, so that a change needs no restart."""
    provider: str = "auto"
    sandbox_spec: SandboxSpec | None = None
    budget: Budget = Budget()
    """Of each turn or run."""
    skills: bool = False
    """Whether chat and MCP's `ask` learn and replay skills. Each user has their own."""
    idle_seconds: PositiveFloat = 600
    """After this long without use, a sandbox is given back."""
    max_turns_per_user: PositiveInt = 8
    max_turns: PositiveInt = 128
    """At once, in this process."""
    max_open_conversations: PositiveInt = 256
    """Over this number, the user who has the most gives back the longest idle sandbox."""
    lease_seconds: PositiveFloat = 20
    """How long a process that has died keeps the others out of a conversation."""

    def __init__(self, settings: Settings | None = None, **options: Any) -> None:
        cls = type(self)
        inherited = {name: value for name, value in settings or cls._concern.load() if name in cls.model_fields}
        super().__init__(**{name: value for name, value in (*inherited.items(), *options.items()) if value is not None})

    @property
    def is_shared(self) -> bool:
        """Whether users are other people than the owner of this machine."""
        return False

    @field_validator("roots")
    @classmethod
    def _exist(cls, roots: tuple[Path, ...]) -> tuple[Path, ...]:
        for root in roots:
            if not root.is_dir():
                raise ValueError(f"{root} is not a folder")
        return roots


class ServerRuntimeConfig(MCPRuntimeConfig):
    """What the HTTP server is started with. `docs/server.md` and `docs/settings.md` describe the fields."""

    _concern: ClassVar[type[StorageSettings]] = ServerSettings

    app_env: str = "local"
    host: str = Field("127.0.0.1", min_length=1)  # An empty one would mean every address.
    port: int = Field(8000, ge=0, lt=2**16)
    token: SecretStr = Field(default_factory=lambda: SecretStr(secrets.token_urlsafe(32)))
    """The login in local mode. `jwt_secret` or `jwks_url` selects shared mode, which ignores it."""
    jwt_secret: SecretStr | None = None
    jwks_url: str | None = None
    jwt_issuer: str | None = None
    jwt_audience: str | None = None
    jwt_tenant_claim: str = "tid"
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: PositiveInt = 2**20
    """Of a request or a WebSocket message."""
    max_upload_bytes: PositiveInt = Field(default_factory=lambda given: (1 if _is_shared(given) else 50) * _GB)
    """Of one file or folder."""
    upload_quota_bytes: PositiveInt | None = Field(default_factory=lambda given: 5 * _GB if _is_shared(given) else None)
    """Of all of one user's uploads."""
    max_sockets_per_user: PositiveInt = 128

    def __init__(self, settings: Settings | None = None, **options: Any) -> None:
        super().__init__(settings, **options)  # Type checkers would make up a signature that needs `home`.

    @property
    def is_shared(self) -> bool:
        """Whether users log in with a JWT, and not with the owner's token."""
        return _is_shared(vars(self))

    @field_validator("allowed_origins", "allowed_hosts", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> list[str]:
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        return [name.lower().rstrip("/") for name in names]

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if not self.is_shared and not re.fullmatch(r"[A-Za-z0-9._~-]+", self.token.get_secret_value()):
            # A browser sends it in a link, and as a WebSocket's subprotocol.
            raise ValueError("FLEET_RLM_TOKEN may hold only letters, digits and ._~-. Make one: openssl rand -hex 32")
        if self.jwt_secret and self.jwks_url:
            raise ValueError("set FLEET_RLM_JWT_SECRET or FLEET_RLM_JWKS_URL, not both")
        if self.jwks_url:
            if not (self.jwt_issuer and self.jwt_audience):  # The same keys sign the tokens of other apps.
                raise ValueError("FLEET_RLM_JWKS_URL needs FLEET_RLM_JWT_ISSUER and FLEET_RLM_JWT_AUDIENCE")
            if (url := urlsplit(self.jwks_url)).scheme != "https" and url.hostname not in LOOPBACK:
                raise ValueError("FLEET_RLM_JWKS_URL must start with https://")
        if self.is_shared:
            self._keep_private()
        if self.app_env == "production":
            if "*" in self.allowed_origins:
                raise ValueError("in production, FLEET_RLM_ALLOWED_ORIGINS must name each origin, not *")
            secret = (self.jwt_secret or self.token).get_secret_value()
            if not self.jwks_url and (len(secret) < _SECRET_CHARACTERS or len(set(secret)) < _SECRET_VARIETY):
                name = "FLEET_RLM_JWT_SECRET" if self.jwt_secret else "FLEET_RLM_TOKEN"
                raise ValueError(f"{name} is too weak for production. Make one with: openssl rand -hex 32")
        return self

    def _keep_private(self) -> None:
        """The temporary folder has every user's repos, downloads and offline sandboxes."""
        kind, _, file = (self.database_url or "").partition(":///")
        database = Path(file) if kind.startswith("sqlite") else None
        for private in filter(None, (self.home, find_env_file(), database, Path(tempfile.gettempdir()))):
            if any(private.resolve().is_relative_to(root) or root.is_relative_to(self.home) for root in self.roots):
                raise ValueError(f"a shared server cannot offer a root that overlaps {private}")

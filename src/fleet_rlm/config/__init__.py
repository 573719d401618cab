"""Settings. An argument beats the environment, which beats `.env`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import dspy
from platformdirs import user_data_path
from pydantic import AfterValidator, AliasChoices, Field, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from fleet_rlm.config.endpoints import ModelType
from fleet_rlm.config.env_file import find_env_file, read_env_file, refuse_broken_lines
from fleet_rlm.config.lms import build_lm, vendor_of
from fleet_rlm.errors import ConfigurationError

ProviderName = Literal["daytona", "daytona-v0", "offline"]

MASK = "********"


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL that starts with http:// or https://")
    return url.rstrip("/")


def _header_safe(key: SecretStr) -> SecretStr:
    # An HTTP client would refuse such a key later, and quote it in its error.
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key has no spaces, line breaks or non-ASCII characters such as curly quotes")
    return key


_Url = Annotated[str, AfterValidator(_http_url)]
_Key = Annotated[SecretStr, AfterValidator(_header_safe)]
_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _variables(*names: str, **default: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **(default or {"default": None}))


class Settings(BaseSettings):
    """Everything that the environment can set. Get one from `load_settings`."""

    model_config = SettingsConfigDict(
        frozen=True,
        case_sensitive=True,
        str_strip_whitespace=True,
        env_ignore_empty=True,
        env_file_encoding="utf-8-sig",
        dotenv_filtering="only_existing",
    )

    provider: Literal["auto", ProviderName] = _variables("FLEET_RLM_PROVIDER", default="auto")
    allow_unconfined: bool = _variables("FLEET_RLM_ALLOW_UNCONFINED", default=False)
    app_env: Annotated[str, AfterValidator(str.lower)] = _variables("APP_ENV", default="local")
    home: _Folder = _variables("FLEET_RLM_HOME", default_factory=lambda: user_data_path("fleet-rlm"))

    daytona_api_key: _Key | None = _variables("DAYTONA_API_KEY")
    daytona_api_url: _Url | None = _variables("DAYTONA_API_URL")
    daytona_v2_api_url: _Url | None = _variables("DAYTONA_V2_API_URL")
    daytona_target: str | None = _variables("DAYTONA_TARGET")

    lm_model: str | None = _variables("DSPY_LM_MODEL")
    lm_api_key: _Key | None = _variables("DSPY_LLM_API_KEY", "DSPY_LM_API_KEY")
    lm_api_base: _Url | None = _variables("DSPY_LM_API_BASE")
    lm_max_tokens: PositiveInt | None = _variables("DSPY_LM_MAX_TOKENS")
    lm_model_type: ModelType | None = _variables("DSPY_LM_MODEL_TYPE")
    lm_timeout: _Seconds = _variables("DSPY_LM_TIMEOUT", default=300)
    lm_cache: bool = _variables("DSPY_LM_CACHE", default=False)

    delegate_lm_model: str | None = _variables("DSPY_DELEGATE_LM_MODEL")
    delegate_lm_api_key: _Key | None = _variables("DSPY_DELEGATE_LM_API_KEY")
    delegate_lm_api_base: _Url | None = _variables("DSPY_DELEGATE_LM_API_BASE")
    delegate_lm_max_tokens: PositiveInt | None = _variables("DSPY_DELEGATE_LM_MAX_TOKENS")
    delegate_lm_model_type: ModelType | None = _variables("DSPY_DELEGATE_LM_MODEL_TYPE")

    database_url: str | None = _variables("DATABASE_URL")
    token: _Key | None = _variables("FLEET_RLM_TOKEN")
    jwt_secret: SecretStr | None = _variables("FLEET_RLM_JWT_SECRET")
    jwks_url: _Url | None = _variables("FLEET_RLM_JWKS_URL")
    jwt_issuer: str | None = _variables("FLEET_RLM_JWT_ISSUER")
    jwt_audience: str | None = _variables("FLEET_RLM_JWT_AUDIENCE")
    jwt_tenant_claim: str = _variables("FLEET_RLM_JWT_TENANT_CLAIM", default="tid")
    allowed_origins: str | None = _variables("FLEET_RLM_ALLOWED_ORIGINS")
    allowed_hosts: str | None = _variables("FLEET_RLM_ALLOWED_HOSTS")

    mlflow_enabled: bool = _variables("MLFLOW_ENABLED", default=False)
    mlflow_tracking_uri: str | None = _variables("MLFLOW_TRACKING_URI")
    mlflow_experiment: str = _variables("MLFLOW_EXPERIMENT", default="fleet-rlm")
    mlflow_auto_start: bool = _variables("MLFLOW_AUTO_START", default=False)
    posthog_enabled: bool = _variables("POSTHOG_ENABLED", default=False)
    posthog_api_key: _Key | None = _variables("POSTHOG_API_KEY")
    posthog_host: _Url | None = _variables("POSTHOG_HOST")
    posthog_capture_content: bool = _variables("POSTHOG_CAPTURE_CONTENT", default=False)

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [(name, _masked(value)) for name, value in self]

    def resolve_provider(self) -> ProviderName:
        """The provider to use, with `auto` decided."""
        if self.provider == "auto":
            if self.daytona_api_key:
                return "daytona-v0" if self.daytona_api_url else "daytona"
            if self.app_env == "production":
                raise ConfigurationError(
                    "APP_ENV is production and DAYTONA_API_KEY is not set. "
                    "Set it, or run code on this machine with FLEET_RLM_PROVIDER=offline."
                )
            return "offline"
        if self.provider != "offline" and not self.daytona_api_key:
            raise ConfigurationError(f"The provider {self.provider} needs DAYTONA_API_KEY, in the environment or .env.")
        if self.provider == "daytona" and self.daytona_api_url and not self.daytona_v2_api_url:
            raise ConfigurationError(
                "The provider daytona ignores DAYTONA_API_URL and would send your key and code to Daytona's cloud. "
                "Use the provider daytona-v0, or unset DAYTONA_API_URL."
            )
        return self.provider

    def masked(self) -> dict[str, Any]:
        """Each variable and its value as JSON data, with keys and the credentials in URLs hidden."""
        return {VARIABLES[name][0]: _masked(value) for name, value in self}

    def secrets(self) -> list[str]:
        return [value.get_secret_value() for _, value in self if isinstance(value, SecretStr)]

    def planner_lm(self, variables: Mapping[str, str] | None = None) -> dspy.LM | None:
        """The model that plans and writes code, or `None`. A vendor's own `variables` default to the real ones."""
        if not self.lm_model:
            return None
        key, base, options = self.lm_api_key, self.lm_api_base, self._lm_options(self.lm_max_tokens)
        return build_lm("DSPY_LM", self.lm_model, key, base, self.lm_model_type, variables, **options)

    def delegate_lm(self, variables: Mapping[str, str] | None = None) -> dspy.LM | None:
        """The model for sub-queries. What is not set for it comes from the planner."""
        model = self.delegate_lm_model or self.lm_model
        if not model:
            return None
        key, base, model_type = self.delegate_lm_api_key, self.delegate_lm_api_base, self.delegate_lm_model_type
        # The planner's key goes only to the service that it is for.
        same_vendor = not self.lm_model or vendor_of(model) == vendor_of(self.lm_model)
        if base == self.lm_api_base is not None or (base is None and same_vendor):
            key, base = key or self.lm_api_key, self.lm_api_base
            if same_vendor:
                model_type = model_type or self.lm_model_type
        options = self._lm_options(self.delegate_lm_max_tokens or self.lm_max_tokens)
        return build_lm("DSPY_DELEGATE_LM", model, key, base, model_type, variables, **options)

    def _lm_options(self, max_tokens: int | None) -> dict[str, Any]:
        return {"max_tokens": max_tokens, "timeout": self.lm_timeout, "cache": self.lm_cache}


VARIABLES = {
    name: [str(variable) for variable in field.validation_alias.choices]
    for name, field in Settings.model_fields.items()
    if isinstance(field.validation_alias, AliasChoices)
}


def load_settings(**arguments: Any) -> Settings:
    """The settings as they are now. Arguments are named as the fields of `Settings`; `None` is "not given"."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if unknown := sorted(arguments.keys() - VARIABLES.keys()):
        raise ConfigurationError(f"Unknown setting: {', '.join(unknown)}")
    path = find_env_file()
    return _validated(path, read_env_file(path), (Path.cwd(), *os.environ.items()), **given)


def settings_from(environment: Mapping[str, str], file: Mapping[str, str]) -> Settings:
    """The settings that this environment and these variables of `.env` would give."""
    values: dict[str, Any] = {}
    for names in VARIABLES.values():
        if found := [source[name] for source in (environment, file) for name in names if source.get(name)]:
            values[names[0]] = found[0]
    return _made(lambda: _Hypothetical(**values), str)


class _Hypothetical(Settings):
    @classmethod
    def settings_customise_sources(cls, settings_cls: Any, init_settings: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
        return (init_settings,)


def get_planner_lm_from_env() -> dspy.LM | None:
    """The model of `DSPY_LM_*`, or `None` if `DSPY_LM_MODEL` is not set."""
    return load_settings().planner_lm()


def get_delegate_lm_from_env() -> dspy.LM | None:
    """The model of `DSPY_DELEGATE_LM_*`, else the planner's, else `None`."""
    return load_settings().delegate_lm()


def configure_planner_from_env() -> bool:
    """Make the planner DSPy's default model. With no model set, change nothing and return `False`."""
    if lm := get_planner_lm_from_env():
        dspy.configure(lm=lm)  # type: ignore[no-untyped-call, unused-ignore]
    return lm is not None


# Every interpreter start loads the settings, and pydantic-settings takes milliseconds: the key is all that it reads.
@lru_cache(maxsize=8, typed=True)
def _validated(path: Path | None, text: str, surroundings: object, /, **arguments: Any) -> Settings:
    refuse_broken_lines(path, text, chain(*VARIABLES.values()))
    values: dict[str, Any] = {VARIABLES[name][0]: value for name, value in arguments.items()}
    return _made(lambda: Settings(_env_file=path, **values), lambda variable: _origin(variable, arguments, path))


def _made(make: Callable[[], Settings], origin: Callable[[str], str]) -> Settings:
    try:
        return make()
    except ValidationError as error:
        problems = [
            f"Bad {origin(str(item['loc'][0]))}: {item['msg'].removeprefix('Value error, ')}" for item in error.errors()
        ]
    # Raised out here so that it has no context: pydantic's error quotes the values.
    raise ConfigurationError("; ".join(problems))


def _origin(variable: str, arguments: Mapping[str, Any], path: Path | None) -> str:
    name = next(name for name, variables in VARIABLES.items() if variable in variables)
    if name in arguments:
        return name
    in_environment = next(filter(os.environ.get, VARIABLES[name]), None)
    return in_environment or f"{' or '.join(VARIABLES[name])} in {path}"


def _masked(value: object) -> object:
    if isinstance(value, SecretStr):
        return MASK
    if isinstance(value, str) and "://" in value:
        url = urlsplit(value)
        return url._replace(netloc=re.sub(".*@", f"{MASK}@", url.netloc), query=url.query and MASK).geturl()
    return str(value) if isinstance(value, Path) else value

"""Making a `dspy.LM` from a model's name, key and address."""

import os
from collections.abc import Mapping
from typing import Any

import dspy
from pydantic import SecretStr

from fleet_rlm.config.concern import ModelType
from fleet_rlm.config.endpoints import TwoEndpointLM, endpoints, vendor_address
from fleet_rlm.config.env_file import file_variables, find_env_file, read_env_file
from fleet_rlm.config.saved import SavedKey
from fleet_rlm.errors import ConfigurationError

EXAMPLE_MODEL = "openai/gpt-6.1-terra"
"""The model that messages, the page and the README suggest."""

# DSPy will not call a server without a key, though a local one ignores it.
PLACEHOLDER_KEY = "no-key"


def vendor_of(model: str) -> str:
    """The part of a model's name before the slash, if it has one."""
    return model.partition("/")[0] if "/" in model else ""


def find_route(model: str, variables: Mapping[str, str]) -> Any:
    """How DSPy reaches a model: its `provider`, `env_key` and `credential_policy`. `None` if LiteLLM does."""
    from dspy.clients.engines.lm15_engine import LM15Engine
    from dspy.lm15 import RouterConfig, UnknownModelError

    try:
        return LM15Engine(RouterConfig(env=variables), model_type="auto").resolve(model)
    except UnknownModelError:
        return None


def _is_same_vendor(model: str, other: str, variables: Mapping[str, str]) -> bool:
    """LiteLLM may take an address from a model's name, so for its vendors the whole name has to match."""
    route, other_route = find_route(model, variables), find_route(other, variables)
    return bool(route.provider == other_route.provider) if route and other_route else model == other


def _may_go(key: SavedKey, model: str, base: str | None, variables: Mapping[str, str]) -> bool:
    if base:
        return key.is_for(base)
    return key.model is not None and _is_same_vendor(model, key.model, variables)


def build_lm(
    prefix: str,
    model: str,
    key: SecretStr | None,
    base: str | None,
    model_type: ModelType | None,
    variables: Mapping[str, str] | None,
    **options: Any,
) -> dspy.LM:
    """The model, with its vendor's variables filling what is not given. Errors name variables by `prefix`."""
    if variables is None:  # DSPy looks for a vendor's own in the process environment only, and not in `.env`.
        variables = file_variables(read_env_file(find_env_file())) | {
            name: value for name, value in os.environ.items() if value
        }
    if base and not vendor_of(model):
        model = f"openai/{model}"
    route = find_route(model, variables)
    provider, name = (route.provider, route.model) if route else ("", model)
    if model_type == "responses" and route and provider not in ("openai", "azure"):
        raise ConfigurationError(
            f"Bad {prefix}_MODEL_TYPE: DSPy has no Responses API for {provider}. "
            f"Unset it, or name the model openai/{name} and set {prefix}_API_BASE."
        )
    vendor = (vendor_of(model) or provider).upper()
    base = base or vendor_address(vendor, provider, variables)
    if isinstance(key, SavedKey) and not _may_go(key, model, base, variables):
        key = None
    api_key = key.get_secret_value() if key else variables.get(route.env_key if route else f"{vendor}_API_KEY")
    if base and not api_key and route and route.credential_policy == "key":
        api_key = PLACEHOLDER_KEY
    options |= {option: value for option, value in {"api_key": api_key, "api_base": base}.items() if value}
    try:
        candidates = endpoints(provider, name, base, model_type)
    except ValueError:
        raise ConfigurationError(f"Bad address for {model} in its vendor's variable: expected a URL") from None
    options["model_type"] = candidates[0].model_type
    try:
        return TwoEndpointLM(model, candidates, **options) if len(candidates) > 1 else dspy.LM(model, **options)
    except (ValueError, dspy.LMConfigurationError) as error:
        raise ConfigurationError(f"Bad {prefix}_MODEL or {prefix}_MAX_TOKENS: {error}") from error

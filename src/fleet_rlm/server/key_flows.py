"""Where each stored key is sent, so that a change of settings cannot send one anywhere new.

It compares what the settings resolve to, not the names that changed, so inheritance and fall-backs are covered.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fleet_rlm.config.lms import PLACEHOLDER_KEY, find_route
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.config.providers import DaytonaSettings
from fleet_rlm.config.saved import SavedKey, Variables
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.server.errors import ApiError


class Flow(NamedTuple):
    """One key, going to one address."""

    key: str | None
    """`None` stands for whatever credentials the vendor's library finds on this machine."""
    vendor: str
    address: str | None


class Files(NamedTuple):
    """The variables of `.env`, and those that are saved with the user's data."""

    env: Variables
    saved: Variables


def refuse_new_flows(old: Files, new: Files, changes: Variables) -> None:
    """Raise `ApiError` if `changes` would send a key that is not among them to a new address."""
    # A bad limit hides no address, so mending it needs no key.
    limits = ("_MAX_TOKENS", "_MODEL_TYPE", "_TIMEOUT", "_CACHE")
    old = Files(*({name: value for name, value in file.items() if not name.endswith(limits)} for file in old))
    known: set[Flow] = set()
    for environment, files in _situations(old, changes):
        with suppress(ConfigurationError):
            known.update(flow for _, flow in _flows(environment, files))
    typed = {value for name, value in changes.items() if name.endswith("_KEY")} | {PLACEHOLDER_KEY}
    for environment, files in _situations(new, changes):
        for variable, flow in _flows(environment, files):
            if flow in known or flow.key in typed:
                continue
            if flow.key is None:
                message = f"The model {flow.vendor} could send this machine's credentials to a new address. "
                message += "Check its spelling (vendor/name; openai/name for a compatible server), or edit .env itself."
            elif os.environ.get(variable):
                message = f"This would send the environment's {variable} to a new address. Change it there."
            else:
                message = f"This would send a stored key to a new address. Enter {variable} in the same change."
            raise ApiError(409, "key_would_move", message)


def _situations(files: Files, changes: Variables) -> list[tuple[Variables, Files]]:
    """What is overridden now takes effect on the day that it no longer is, or in a folder with no `.env`."""
    without_changes = {name: value for name, value in os.environ.items() if name not in changes}
    elsewhere = files._replace(env={})
    return [(os.environ, files), (without_changes, files), (without_changes, elsewhere), ({}, elsewhere)]


def _flows(environment: Variables, files: Files) -> Iterator[tuple[str, Flow]]:
    """Each flow, and the variable that would give it a key of its own."""
    settings = ModelSettings.given(environment, *files)
    yield from (("DAYTONA_API_KEY", flow) for flow in _daytona_flows(DaytonaSettings.given(environment, *files)))
    variables = {name: value for name, value in (*files.env.items(), *environment.items()) if value}
    keys = {key.get_secret_value() for key in (settings.lm_api_key, settings.delegate_lm_api_key) if key}
    for variable, build in (
        ("DSPY_LLM_API_KEY", settings.planner_lm),
        ("DSPY_DELEGATE_LM_API_KEY", settings.delegate_lm),
    ):
        if lm := build(variables):
            route, key, base = find_route(lm.model, variables), lm.kwargs.get("api_key"), lm.kwargs.get("api_base")
            vendor = route.provider if route else lm.model.partition("/")[0]
            is_chosen = base is not None and base in (settings.lm_api_base, settings.delegate_lm_api_base)
            if key and (is_chosen or key in keys):  # Otherwise it is a vendor's own key, going to that vendor.
                yield variable, Flow(key, vendor, base)
            # Without a key, LiteLLM tries other vendors' keys. With one, it may still sign with a cloud's login.
            if (not key and (is_chosen or not route)) or (is_chosen and not route):
                yield variable, Flow(None, vendor, base)


def _daytona_flows(settings: DaytonaSettings) -> Iterator[Flow]:
    """With `offline` the key still has an address, or two changes could move it."""
    if key := settings.daytona_api_key:
        urls = {"daytona": settings.daytona_v2_api_url, "daytona-v0": settings.daytona_api_url}
        automatic = settings.model_copy(update={"provider": "auto"}).resolve_provider()
        for provider in urls.keys() & {settings.provider, automatic}:
            url = urls[provider]
            is_withheld = url and isinstance(key, SavedKey) and not key.is_for(url)
            if not is_withheld:
                yield Flow(key.get_secret_value(), provider, url)

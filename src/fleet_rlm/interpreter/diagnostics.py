"""What works on this machine, and what to do about the rest."""

import copy
import os
import re
import shutil
import sys
from dataclasses import dataclass
from typing import Any, Literal

import dspy
from dspy.primitives.code_interpreter import CodeInterpreterError
from dspy.utils.exceptions import AdapterParseError

from fleet_rlm.config import load_settings
from fleet_rlm.config.extras import EXTRAS, is_installed
from fleet_rlm.config.lms import EXAMPLE_MODEL, find_route
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.errors import ConfigurationError, ModelError
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.interpreter.runtime import choose_provider
from fleet_rlm.providers.automatic import provider_name
from fleet_rlm.providers.registry import PROVIDERS
from fleet_rlm.runs.adapter import tolerant_adapter
from fleet_rlm.runs.budget import Budget, Meter
from fleet_rlm.runs.metered import MeteredLM
from fleet_rlm.runs.models import choose_models, explain
from fleet_rlm.runs.run import Run
from fleet_rlm.sandbox.spec import SandboxSpec

_GET_NAMESPACES = (
    "For those, let this user make namespaces. On Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0, or an "
    "AppArmor profile with `userns,` for this Python. Elsewhere: sysctl user.max_user_namespaces. Most containers "
    "allow none."
)
_MODEL_SECONDS = 60
_SANDBOX_SECONDS = 180
_REQUEST = "Reply with the one word: ready"
_REFUSALS = (400, 403, 404, 405, 422, 501)


@dataclass(frozen=True)
class Finding:
    """The result of one check, and what to do about it."""

    subject: str
    status: Literal["ok", "missing", "failed"]
    """What is `missing` is optional; what has `failed` keeps code from running."""
    detail: str
    remedy: str = ""


def diagnose(provider: str = "auto", lm: Any = None, *, call_models: bool = False) -> list[Finding]:
    """Check the provider, confinement, model, git, extras and settings. Models are called only if asked."""
    findings = _what_runs_need(provider, lm, call_models=call_models)
    try:
        load_settings()
    except ConfigurationError as error:
        for problem in re.split("; (?=Bad )", str(error)):
            if not any(problem in finding.detail for finding in findings):
                findings.append(Finding("settings", "missing", problem, "It stops only what uses it."))
    return findings


def _what_runs_need(provider: str, lm: Any, *, call_models: bool) -> list[Finding]:
    try:
        provider = provider_name(provider)
    except CodeInterpreterError as error:
        return [Finding("settings", "failed", str(error))]
    extras = [_extra(name) for name in EXTRAS]
    model = _model(lm, call=call_models)
    checked = _provider(provider, start=call_models and provider not in PROVIDERS)  # Its `check` may try nothing.
    return [checked, _confinement(needed=provider == "offline"), model, _git(), *extras]


def try_models(lm: Any = None, sub_lm: Any = None) -> str:
    """Call the planner as a turn does, and any other delegate. Raises `ModelError` or `ConfigurationError`."""
    planner, delegate = choose_models(lm, sub_lm)
    trials = [(planner, "DSPY_LM", _take_a_step)]
    if delegate is not planner:
        trials.append((delegate, "DSPY_DELEGATE_LM", _answer_a_query))
    for model, prefix, call in trials:
        limit = {}
        if isinstance(model.engine, str):  # A custom engine has its own.
            own = model.kwargs.get("timeout")
            limit["timeout"] = min(own, _MODEL_SECONDS) if isinstance(own, int | float) else _MODEL_SECONDS
        once = model.copy(cache=False, num_retries=0, **limit)  # From the cache, a dead server would answer too.
        try:
            with dspy.context(disable_history=True):
                call(Run(Meter(Budget()), once, once).planner)
        except (dspy.LMError, AdapterParseError) as error:
            advice = _advice(model, prefix, error) if isinstance(error, dspy.LMError) else ""
            raise ModelError(f"{model.model}: {explain(error)}{advice}") from None
    return f"{' and '.join(model.model for model, _, _ in trials)} answered."


def _answer_a_query(model: MeteredLM) -> None:
    model(_REQUEST)


def _take_a_step(model: MeteredLM) -> None:
    """One request, with tools and streamed: a service may refuse either, and still answer plain text."""
    agent = dspy.ReAct(dspy.make_signature("message -> assistant_response"), tools=[])
    adapter = copy.copy(tolerant_adapter())
    adapter.use_json_adapter_fallback = False
    tools, history = list(agent.tools.values()), dspy.History(messages=[])
    try:
        with dspy.context(lm=model.streaming(lambda text: None), adapter=adapter):
            agent.react(message=_REQUEST, tools=tools, history=history, turn_budget="Submit now.")
    except AdapterParseError as error:
        if not error.lm_response:  # A turn gets over a reply that is only in the wrong form.
            raise


def _advice(model: Any, prefix: str, error: dspy.LMError) -> str:
    if isinstance(error, dspy.LMTimeoutError) and model.kwargs.get("timeout") not in range(_MODEL_SECONDS):
        return f" This test waits {_MODEL_SECONDS} s at most, whatever is set."
    route = find_route(model.model, {})
    if not (route and route.provider == "openai" and model.kwargs.get("api_base")) or error.status not in _REFUSALS:
        return ""
    used, other = ("Chat", "responses") if model.model_type == "chat" else ("Responses", "chat")
    return (
        f" If this server or model does not take such a call through the {used} API, set {prefix}_MODEL_TYPE={other}."
    )


def try_sandbox(provider: str = "auto", spec: SandboxSpec | None = None) -> str:
    """Start a sandbox, run a cell and delete it."""
    with DaytonaInterpreter(provider=provider, sandbox_spec=spec, timeout=_SANDBOX_SECONDS) as interpreter:
        python = interpreter.execute("import platform; print(platform.python_version())").strip()[:20]
        return f"A sandbox on {interpreter.provider} ran Python {python}."


def _provider(name: str, *, start: bool) -> Finding:
    if name == "offline":
        return Finding("provider", "ok", "offline: code runs on this machine", "Set DAYTONA_API_KEY to use Daytona.")
    try:
        detail = f"{name}: {choose_provider(name).check()}"
        return Finding("provider", "ok", f"{detail}. {try_sandbox(name)}" if start else detail)
    except CodeInterpreterError as error:
        return Finding("provider", "failed", f"{name}: {error}")


def _confinement(*, needed: bool) -> Finding:
    try:
        with DaytonaInterpreter(provider="offline", timeout=30) as interpreter:
            isolation = interpreter.session.isolation
    except CodeInterpreterError as error:
        return Finding("confinement", "failed" if needed else "missing", str(error))
    if isolation == "none":
        remedy = "Use Docker, Daytona, or a Linux kernel with Landlock (5.13 or later)."
        return Finding("confinement", "missing", "none: offline code runs unconfined, as you allowed", remedy)
    return Finding("confinement", "ok", *_tier(isolation))


def _tier(isolation: str) -> tuple[str, str]:
    """What the layers leave out, and how to get that."""
    if sys.platform != "linux":
        return isolation, ""
    from fleet_rlm.providers.offline.jail.namespaces import bounds_processes
    from fleet_rlm.providers.offline.launch import why_no_namespaces

    if "namespaces" not in isolation:
        lacks = f"{isolation}, with no /tmp, /proc, terminals or loopback of its own ({why_no_namespaces()})"
        return lacks, _GET_NAMESPACES
    if not bounds_processes(as_root=os.getuid() == 0):
        remedy = "That takes Linux 5.14 for an ordinary user, and 6.14 for root."
        return f"{isolation}, with no bound on the number of processes", remedy
    return isolation, ""


def _model(lm: Any, *, call: bool) -> Finding:
    try:
        model = lm or ModelSettings.load().planner_lm()
        if call and model:
            return Finding("model", "ok", try_models(lm))
    except CodeInterpreterError as error:
        return Finding("model", "failed", str(error))
    if model is None:
        remedy = f"Set DSPY_LM_MODEL (such as {EXAMPLE_MODEL}) and its key; for a local server, DSPY_LM_API_BASE too."
        return Finding("model", "missing", "none is set", remedy)
    return Finding("model", "ok", f"{model.model} (not called)")


def _git() -> Finding:
    if path := shutil.which("git"):
        return Finding("git", "ok", path)
    return Finding("git", "missing", "not installed", "Install git 2.31 or later to work on repos.")


def _extra(name: str) -> Finding:
    if is_installed(name):
        return Finding(f"extra {name}", "ok", "installed")
    return Finding(f"extra {name}", "missing", "not installed", f'In a clone, run: pip install ".[{name}]"')

"""What users may rely on is listed in tests/public_surface.txt. Add lines to it; change or remove none."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pydantic
import pytest
import typer.main
from starlette.routing import Route

import fleet_rlm
from fleet_rlm import server, testing
from fleet_rlm.cli import app
from fleet_rlm.cli.chat.commands import COMMANDS
from fleet_rlm.config import VARIABLES
from fleet_rlm.driver.helpers import HELPERS
from fleet_rlm.sandbox.provider import Receiver, Sandbox
from fleet_rlm.server.mcp.tools import TOOLS

PINNED = Path(__file__).parents[1] / "public_surface.txt"
# Only the package and DSPy call these.
INTERNAL = {"abandon", "adopt_checkout", "constants", "discard", "prepare_volume", "recall", "release", "share"}
INTERNAL |= {"adopt_tree", "tree_path", "invoke_tool", "provide_dspy", "on_call", "on_lm_end", "on_lm_start"}
INTERNAL |= {"sizes_for"}
GIVEN = (fleet_rlm.DaytonaSandboxSession, fleet_rlm.Running, Receiver, Sandbox)  # Users never call these.
DEEP = [
    "config.load_settings",
    "integrations.observability.mlflow_autolog.autolog",
    "integrations.observability.mlflow_feedback.feedback_rows",
    "integrations.observability.mlflow_feedback.find_trace",
    "integrations.observability.mlflow_feedback.log_feedback",
    "integrations.observability.posthog_callback.PostHogCallback",
]


def call(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def with_default(name, default):
    """The default has a line of its own, so that a change to it is a line that has gone."""
    yield name
    default = default.as_posix() if isinstance(default, Path) else getattr(default, "value", default)
    if isinstance(default, str | int | float | tuple | dict):
        yield f"{name} = {default!r}"


def fields(name, kind):
    found = kind.__dataclass_fields__ if dataclasses.is_dataclass(kind) else kind.model_fields
    for key, field in found.items():
        if not key.startswith("_"):
            yield from with_default(f"{name}.{key}", field.default)


def members(name, value):
    if inspect.isfunction(value):
        yield call(name, value)
    elif not inspect.isclass(value) or value is testing.ProviderContract:  # whose tests may change
        yield name
    elif issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("fleet_rlm")]
        if value is fleet_rlm.File:  # Its one field is pydantic's.
            yield call(name, value.__init__)
        elif issubclass(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
            yield from fields(name, value)
        elif any("__init__" in vars(base) for base in ours) and value not in GIVEN:
            yield call(name, value.__init__)
        keys = {key for base in ours for key in vars(base) if not key.startswith(("_", "model_"))} - INTERNAL
        if value is fleet_rlm.RLM:  # Its other methods are the parts of its loop.
            keys &= {"forward", "aforward", "resume", "aresume"}
        for key in keys:
            if isinstance(member := getattr(value, key, None), property):
                yield f"{name}.{key}"
            elif inspect.isroutine(member):
                yield call(f"{name}.{key}", member)


def commands(name, command):
    yield name
    for each in command.params:
        if each.param_type_name == "option":
            yield from with_default(f"{name} {each.opts[0]}", each.default or None)
            yield from (f"{name} {flag}" for flag in each.opts[1:] + each.secondary_opts)
    if arguments := [each.name.upper() for each in command.params if each.param_type_name == "argument"]:
        yield f"{name} {' '.join(arguments)}"
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", child)


def attributes():
    """The documented ones that only an instance has."""
    with testing.Emulator() as emulator, fleet_rlm.DaytonaSandboxRuntime().create_session() as session:
        for name in "url", "api_key":
            yield from members(f"testing.Emulator.{name}", getattr(emulator, name))
        for name in "sandbox_id", "provider", "isolation", "commit", "phase_timings_ms":
            yield from members(f"DaytonaSandboxSession.{name}", getattr(session, name))
        for name, fault in inspect.getmembers(emulator.faults, inspect.ismethod):
            if not name.startswith("_") and name not in ("apply", "before_reply", "stream"):
                yield call(f"testing.Emulator.faults.{name}", fault)


def surface():
    yield from attributes()
    for protocol in Receiver, Sandbox:  # What a `Provider` is given, and what it returns.
        yield from members(f"protocol {protocol.__name__}", protocol)
    for kind in fleet_rlm.Provider, fleet_rlm.CommandProvider:
        yield from (f"{kind.__name__}.{key}" for key in inspect.get_annotations(kind))
    yield from (f"protocol Sandbox.{key}" for key in inspect.get_annotations(Sandbox))
    for name in DEEP:
        yield from members(name, pkgutil.resolve_name(f"fleet_rlm.{name}"))
    yield from (f"mcp {name}({', '.join(tool.model_fields)})" for name, tool in TOOLS.items())
    for module in fleet_rlm, server, testing:
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}".removeprefix("fleet_rlm."), getattr(module, name))
    yield from (call(f"helper {name}", helper) for name, helper in HELPERS.items() if not name.startswith("_"))
    for name, tool in fleet_rlm.RLMReActChatAgent(volume_name="notes").tools.items():
        yield f"tool {name}({', '.join(tool.args)})"
    yield from (f"setting {variable}" for variables in VARIABLES.values() for variable in variables)
    yield from commands("fleet-rlm", typer.main.get_command(app))
    yield from (f"chat /{name}" for name in COMMANDS)
    web = server.create_app()
    yield from (f"route {route.path}" for route in web.routes if isinstance(route, Route))
    yield f"route {web.url_path_for('chat')} WEBSOCKET"
    for path, methods in web.openapi()["paths"].items():
        yield from (f"route {path} {method.upper()}" for method in methods)


def extends(new, old):
    """Whether `new` is the call `old`, with more keywords that have defaults."""
    (name, _, mine), (old_name, _, theirs) = new.partition("("), old.partition("(")
    mine, theirs = (re.findall(r"[^, ][^,]*", text.removesuffix(")")) for text in (mine, theirs))
    if name.startswith("mcp "):  # Its fields go by name.
        return name == old_name and set(theirs) <= set(mine)
    mine = [bare if (bare := each.partition("=")[0]) in theirs else each for each in mine]  # It gained a default.
    star = next((place for place, each in enumerate(mine) if re.fullmatch(r"\*\w*", each)), len(mine))
    kept = mine[: star + 1] + [each for each in mine[star + 1 :] if each in theirs or "=" not in each]
    return name == old_name and kept in (theirs, [*theirs, "*"])


@pytest.mark.parametrize(
    ("new", "is_extension"),
    [("f(a, b=1, *, c=2)", True), ("f(a, b=1, *, c)", False), ("f(a, *, b=1)", False), ("f(a, c=2, b=1)", False)],
)
def test_only_a_new_optional_keyword_extends_a_call(new, is_extension):
    assert extends(new, "f(a, b=1)") is is_extension


def test_a_parameter_may_gain_a_default_but_not_lose_or_change_one():
    assert [extends(new, "f(a, b=1)") for new in ("f(a=0, b=1)", "f(a, b)", "f(a, b=2)")] == [True, False, False]


def lost(pinned, found):
    return [old for old in pinned - found if not any(extends(new, old) for new in found)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(*, a=1)", "f(*, a=2)"),
        ("f(*, a=(1,))", "f(*, a=(1, 2))"),
        ("Budget.max_calls = 100", "Budget.max_calls = 50"),
        ("Spec.sizes = (1,)", "Spec.sizes = (1, 2)"),
    ],
)
def test_a_changed_default_is_a_loss(old, new):
    assert lost({old}, {new}) == [old]


def test_the_surface_is_the_pinned_one():
    found, pinned = set(surface()), set(PINNED.read_text().splitlines())
    gone = lost(pinned, found)
    assert not gone, "These have changed or gone:\n" + "\n".join(sorted(gone))
    assert not found - pinned, f"If these are to last, add them to {PINNED.name}:\n" + "\n".join(sorted(found - pinned))

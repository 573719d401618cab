"""The manual's lists of keywords, tools, events, commands, settings and routes keep up with the code."""

import inspect
import re
from pathlib import Path
from typing import get_args

import typer

from fleet_rlm import Budget, RLMReActChatAgent, ask
from fleet_rlm.cli import app
from fleet_rlm.config import VARIABLES
from fleet_rlm.runs.events import EventKind
from fleet_rlm.server import create_app
from fleet_rlm.server.frames import Frame

ROOT = Path(__file__).parents[2]


def read(*patterns):
    return "\n".join(file.read_text(encoding="utf-8") for pattern in patterns for file in ROOT.glob(pattern))


def section(page, heading):
    return read(f"docs/{page}").partition(f"# {heading}\n")[2].partition("\n#")[0]


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def commands(group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from ((f"{name} {subname}", subcommand) for subname, subcommand in commands(command))
        else:
            yield name, command


def missing_from(page, names):
    assert names
    text = read(f"docs/{page}")
    return [name for name in names if f"`{name}`" not in text]


def keywords(function):
    return [name for name, each in inspect.signature(function).parameters.items() if each.kind is each.KEYWORD_ONLY]


def test_keywords():
    assert not missing_from("ask.md", keywords(ask))
    assert not missing_from("agent.md", keywords(RLMReActChatAgent.__init__))
    assert not missing_from("budgets.md", Budget.model_fields)


def test_tools():
    with RLMReActChatAgent(volume_name="notes") as agent:
        assert not missing_from("tools.md", agent.tools)


def test_kinds_and_codes_of_events():
    source = read("src/fleet_rlm/run*/**/*.py")
    assert not missing_from("events.md", get_args(EventKind))
    assert not missing_from("events.md", re.findall(r'code="(\w+)"', source))


def test_commands():
    listed = quoted(section("commands.md", "Commands").partition("\n- ")[2]) - {"fleet", "-"}
    assert listed == dict(commands(typer.main.get_command(app))).keys()


def test_flags_have_help_and_the_manual_names_only_real_ones():
    root = typer.main.get_command(app)
    parameters = [each for command in (root, *dict(commands(root)).values()) for each in command.params]
    options = [each for each in parameters if each.param_type_name == "option"]
    assert not [option.opts for option in options if not option.help]

    real = {"--help"} | {flag for option in options for flag in option.opts + option.secondary_opts}
    manual = read("README.md", "CHANGELOG.md", "docs/**/*.md").replace("\\\n", " ")
    starts = "|".join(["fleet ", "fleet-rlm ", "`--", *(f"`{name} " for name in root.commands)])
    uses = re.findall(rf"(?:{starts})[^`|\n]*", manual)
    named = {flag for use in uses for flag in re.findall(r"--[a-z][a-z-]*(?![a-z*-])", use)}
    of_other_programs = {"--link-mode", *re.findall(r'"(--[a-z-]+)"', read("benchmarks/*.py"))}
    assert named
    assert not sorted(named - real - of_other_programs)


def test_settings():
    named = {name for name in quoted(read("docs/settings.md")) if re.fullmatch(r"[A-Z]\w*_[A-Z_]+", name)}
    vendors = {"ANTHROPIC_API_KEY", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST", "VENDOR_API_BASE", "VENDOR_BASE_URL"}
    assert named - vendors == {"FLEET_RLM_ENV_PATH"}.union(*VARIABLES.values())


def test_routes():
    def route(method, path):
        return method.upper(), re.sub(r"{\w+}", "{}", path.removeprefix("/api/v1/"))

    listed = re.findall(r"`(GET|POST|PUT|PATCH|DELETE) ([^`?]+)", read("docs/**/*.md"))
    served = {route(method, path) for path, methods in create_app().openapi()["paths"].items() for method in methods}
    assert {route(*each) for each in listed} == served


def test_error_codes():
    source = read("src/fleet_rlm/server/**/*.py")
    raised = set(re.findall(r'(?:ApiError\(\s*\d+,\s*|NotApplied\(code=)"(\w+)"', source))
    named_after_status = {"bad_request", "method_not_allowed"}
    on_other_pages = {"budget_spent", "mlflow_off", "mlflow_unavailable"}
    assert quoted(section("server.md", "Errors")) - {"code", "message"} == raised - on_other_pages | named_after_status
    assert on_other_pages <= quoted(read("docs/mcp.md", "docs/observability.md"))


def test_frames_that_a_client_sends():
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)", section("websocket.md", "What you send"), re.MULTILINE)
    assert {kind: quoted(fields) for kind, fields in rows if kind != "type"} == {
        frame.__name__.lower(): frame.model_fields.keys() - {"type", "request_id"} for frame in get_args(Frame)
    }

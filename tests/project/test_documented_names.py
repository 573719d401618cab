"""The manual's lists of keywords, tools and events keep up with the code."""

import inspect
import re
from pathlib import Path
from typing import get_args

from fleet_rlm import Budget, RLMReActChatAgent, ask
from fleet_rlm.runs.events import EventKind

ROOT = Path(__file__).parents[2]


def missing_from(page, names):
    assert names
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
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
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("src/fleet_rlm/run*/**/*.py"))
    assert not missing_from("events.md", get_args(EventKind))
    assert not missing_from("events.md", re.findall(r'code="(\w+)"', source))

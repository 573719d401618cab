"""Buffers, notes on the volume, and core memory."""

import pytest

from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.runtime.agent.tools.base import traits_of


@pytest.fixture
def agent():
    with RLMReActChatAgent(provider="offline", volume_name="notes") as agent:
        yield agent


def test_buffers_are_shared_with_code(tool):
    tool("add_buffer", name="found", value={"line": 3})
    tool("run_python", code="add_buffer('found', {1})\nfor n in range(500): add_buffer('many', n)")
    assert tool("get_buffer", name="found")["values"] == [{"line": 3}, "{1}"]
    first = tool("get_buffer", name="many")
    assert first["values"] + tool("get_buffer", name="many", offset=first["next_offset"])["values"] == [*range(500)]
    tool("clear_buffer", name="many")
    assert tool("run_python", code="len(get_buffer('many')), len(get_buffer('found'))")["output"] == "(0, 2)"


def test_notes_outlive_the_sandbox(agent, tool):
    assert tool("list_memory")["paths"] == []
    tool("write_memory", path="people/żoë.md", content="likes tea\n")
    agent.workspace.release()
    assert tool("list_memory")["paths"] == ["people/żoë.md"]
    assert tool("read_memory", path="people/żoë.md")["text"] == "1: likes tea"
    assert tool("run_python", code="load_from_volume('memory/people/żoë.md')")["output"] == "likes tea\n"
    with pytest.raises(FileNotFoundError):
        tool("read_memory", path="nobody.md")


def test_notes_stay_in_memory(tool):
    tool("run_python", code="import os; open('a', 'w').close(); os.symlink(os.getcwd(), MEMORY_ROOT + '/memory/out')")
    for path in "../meta/format.json", "/a", "", "out/a":
        with pytest.raises(PermissionError):
            tool("write_memory", path=path, content="x")
        with pytest.raises(PermissionError):
            tool("read_memory", path=path)


def test_notes_need_a_volume_and_writing_needs_approval(agent):
    assert agent.tools.keys() - RLMReActChatAgent().tools.keys() == {"list_memory", "read_memory", "write_memory"}
    assert traits_of(agent.tools["write_memory"]).is_risky({})


def test_core_memory_is_edited_without_a_sandbox(agent, tool):
    tool("core_memory_append", block="human", text="Name: Ada")
    events = []
    agent.start_command("core_memory_append", {"block": "human", "text": "Likes tea"}).result(events.append)
    [update] = [event for event in events if event.kind == "memory_update"]
    assert agent.memory.human == update.text == "Name: Ada\nLikes tea" and update.payload["block"] == "human"
    tool("core_memory_replace", block="human", text="Name: Grace")
    for block, text in ("human", "x" * 1995), ("model_config", "x"):
        with pytest.raises(ValueError, match=block):
            tool("core_memory_append", block=block, text=text)
    assert agent.memory.human == "Name: Grace" and not agent.workspace.is_started

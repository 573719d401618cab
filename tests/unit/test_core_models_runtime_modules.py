"""Each ready-made module, as a tool of the agent."""

import pytest

from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.runtime.agent.tools.base import traits_of
from fleet_rlm.runtime.modules import MODULES
from fleet_rlm.testing.scripted import ScriptedLM

HIT = {"path": "app.log", "line": 2, "text": "ERROR disk"}
READERS = {
    "summarize_long_document": ({}, {"summary": "A fault.", "key_points": ["disk"], "left_out": ""}, []),
    "extract_from_logs": ({"query": "errors"}, {"total": 1, "matches": [HIT], "patterns": []}, [(2, True)]),
    "grounded_answer": (
        {"question": "Why?"},
        {"answer": "See app.log:2 and app.log:9", "found": True},
        [(2, True), (9, False)],
    ),
    "triage_incident_logs": (
        {},
        {"severity": "high", "probable_causes": ["Full:\napp.log:2"], "affected_components": [], "next_steps": []},
        [(2, True)],
    ),
    "plan_code_change": ({"task": "Fix"}, {"steps": [{"path": "a", "change": "b"}], "checks": [], "risks": []}, []),
}
SMALL = {
    "clarification_questions": (
        {"request": "Tidy up"},
        {"questions": ["What?"], "can_proceed": False, "assumptions": ["The docs"]},
    ),
    "propose_core_memory_update": (
        {"conversation": "I am Ada"},
        {"action": "append", "block": "human", "text": "Ada", "reason": "A name"},
    ),
    "memory_action_intent": (
        {"request": "Note this", "notes": ["a.md"]},
        {"action": "write", "path": "b.md", "content": "this", "needs_confirmation": False},
    ),
}


def test_every_module_is_a_tool_and_only_the_readers_delegate():
    tools = RLMReActChatAgent().tools
    assert MODULES.keys() == READERS.keys() | SMALL.keys()
    assert {name for name in MODULES if traits_of(tools[name]).delegates} == READERS.keys()
    schema = tools["grounded_answer"].as_function_tool().parameters
    assert (list(schema["properties"]), schema["required"]) == (["question", "paths"], ["question"])


@pytest.mark.parametrize("name", READERS)
def test_a_reader_works_on_what_is_loaded(name, tmp_path):
    inputs, outputs, citations = READERS[name]
    (tmp_path / "app.log").write_text("ok\nERROR disk\n")
    lm = ScriptedLM.cells(f"assert search_files('ERROR', paths[0]) == [{HIT}]\nSUBMIT(**{outputs})")
    with RLMReActChatAgent(provider="offline", sub_lm=lm, lm=ScriptedLM([])) as agent:
        agent.workspace.configure(None, None, [tmp_path / "app.log"])
        result = agent.execute_command(name, inputs)
    assert [(item["line"], item["verified"]) for item in result.pop("citations")] == citations
    assert result == outputs


@pytest.mark.parametrize("name", SMALL)
def test_a_small_module_is_one_call_and_changes_nothing(name):
    inputs, outputs = SMALL[name]
    with RLMReActChatAgent(provider="offline", lm=(lm := ScriptedLM([outputs]))) as agent:
        agent.memory.human = "Likes tea"
        assert agent.execute_command(name, inputs) == outputs
        assert agent.memory.human == "Likes tea" and not agent.workspace.is_started
    [request] = lm.requests
    assert next(iter(inputs.values())) in request
    assert ("Likes tea" in request) == (name == "propose_core_memory_update")

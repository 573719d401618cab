import dspy
import pytest

from fleet_rlm.testing import say, use_tool

SCRIPTS = {
    "auto": [use_tool("run_python", code="print('working')"), say("Done.")],
    "tools_only": [use_tool("run_python", code="print('working')"), say("Done.")],
    "rlm_only": [{"plan": "Work.", "code": "print('working')\nSUBMIT('Done.')"}],
}


@pytest.mark.parametrize("mode", SCRIPTS)
def test_each_mode_streams_its_work_and_one_final(make_agent, mode):
    events = list(make_agent(*SCRIPTS[mode]).iter_chat_turn_stream("Go", mode=mode))
    kinds = [event.kind for event in events]
    assert ("rlm_executing" in kinds, "tool_call" in kinds) == (mode == "rlm_only", mode != "rlm_only")
    assert [event.text for event in events if event.kind == "cell_output"] == ["working\n"]
    assert [event for event in events if event.is_terminal] == [events[-1]]
    assert (events[-1].kind, events[-1].text) == ("final", "Done.")


@pytest.mark.parametrize("mode", SCRIPTS)
def test_each_mode_ends_a_failure_with_one_error(make_agent, mode):
    events = list(make_agent(dspy.LMRateLimitError("slow down")).iter_chat_turn_stream("Go", mode=mode))
    assert [event.kind for event in events if event.is_terminal] == [events[-1].kind] == ["error"]
    assert "rate limit" in events[-1].text


def test_a_child_rlm_is_streamed_under_the_tool_that_started_it(make_agent):
    agent = make_agent(use_tool("rlm_query", prompt="?"), *SCRIPTS["rlm_only"], say("Done."))
    events = {event.id: event for event in agent.iter_chat_turn_stream("Go")}
    event, path = next(event for event in events.values() if event.kind == "cell_output"), []
    while event := events.get(event.parent_id):
        path.append(event.kind)
    assert path == ["reasoning_step", "rlm_executing", "tool_call", "reasoning_step"]

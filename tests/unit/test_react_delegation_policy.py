import dspy

from fleet_rlm import Budget
from fleet_rlm.testing import ScriptedLM, say, use_tool

QUERY = use_tool("rlm_query", prompt="How many?")


def child(code):
    return ScriptedLM(lambda prompt: {"plan": "Work.", "code": code})


def test_a_child_runs_on_the_delegate_and_each_turn_has_its_own_counts(make_agent):
    agent = make_agent(QUERY, say("One."), say("Two."), sub_lm=child("SUBMIT(str(6 * 7))"))
    first, second = agent.chat_turn("Delegate"), agent.chat_turn("Just talk")
    assert "42" in first.trajectory[0]["output"]
    assert (first.delegations, first.usage.calls, second.delegations) == (1, 3, 0)


def test_delegations_are_limited_in_each_turn(make_agent):
    turn = QUERY, QUERY, say("Done.")
    agent = make_agent(*turn, *turn, sub_lm=child("SUBMIT('seen')"), budget=Budget(max_delegations=1))
    for _ in range(2):
        allowed, refused = agent.chat_turn("Go").trajectory
        assert "seen" in allowed["output"]
        assert "max_delegations" in refused["output"]


def test_depth_is_limited(make_agent):
    code = "try: SUBMIT('>' + sub_rlm('deeper'))\nexcept RuntimeError as error: SUBMIT(str(error))"
    result = make_agent(QUERY, say("Done."), sub_lm=child(code)).chat_turn("Go")
    assert result.delegations == 2
    assert ">RuntimeError: No child RLM can start here" in result.trajectory[0]["output"]


def test_the_planner_takes_over_from_a_failing_delegate(make_agent):
    broken = ScriptedLM(lambda prompt: dspy.LMAuthError("no"))
    agent = make_agent(QUERY, {"plan": "Work.", "code": "SUBMIT('by the planner')"}, say("Done."), sub_lm=broken)
    result = agent.chat_turn("Go")
    assert "by the planner" in result.trajectory[0]["output"]
    assert result.fallbacks == 1


def test_queries_from_code_draw_on_the_turns_budget(make_agent):
    sub_lm = ScriptedLM(str.upper)
    flood = use_tool("run_python", code="for _ in range(500): llm_query('a')")
    result = make_agent(flood, say("Partly."), sub_lm=sub_lm).chat_turn("Go", budget=Budget(max_calls=5))
    assert (len(sub_lm.requests), result.usage.calls, result.reply, result.stopped_by) == (3, 5, "Partly.", "max_calls")

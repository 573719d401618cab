from fleet_rlm.testing import ScriptedLM, say, use_tool


def test_tools_only_offers_and_runs_nothing_that_is_an_rlm(make_agent):
    attempts = use_tool("rlm_query", prompt="?"), use_tool("run_python", code="sub_rlm('?')")
    agent = make_agent(*attempts, say("Done."), mode="tools_only")
    result = agent.chat_turn("Go")
    assert "rlm_query" not in agent.lm.requests[0]
    assert "summarize_long_document" not in agent.lm.requests[0]
    assert "no tool named 'rlm_query'" in result.trajectory[0]["output"]
    assert "No child RLM can start" in result.trajectory[1]["output"]
    assert result.delegations == 0


def test_rlm_only_goes_straight_to_one_rlm_over_what_is_loaded(make_agent, tmp_path):
    (log := tmp_path / "app.log").write_text("ok\nERROR\nERROR\n")
    lm = ScriptedLM.cells("SUBMIT(f\"{read_file(files[0]).count('ERROR')} errors, from app.log:2\")")
    agent = make_agent(lm=lm, mode="rlm_only", context_paths=[log])
    result = agent.chat_turn("How many errors?")
    assert (result.reply, result.usage.calls, result.delegations) == ("2 errors, from app.log:2", 1, 0)
    assert result.citations[0].verified
    assert "run_command" not in lm.requests[0]


def test_a_mode_can_be_chosen_for_one_turn_and_the_conversation_is_shared(make_agent):
    agent = make_agent(
        say("Teal it is."), {"plan": "Recall.", "code": "SUBMIT(str('Teal' in conversation))"}, say("Bye.")
    )
    agent.chat_turn("Pick a colour")
    assert agent.chat_turn("Did you?", mode="rlm_only").reply == "True"
    assert agent.chat_turn("Bye").reply == "Bye."
    assert "Did you?" in agent.lm.requests[-1]

import asyncio
import json

import dspy
import pytest

from fleet_rlm import ConfigurationError, ModelError
from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.testing import ScriptedLM, ScriptedServer, say, use_tool


def test_it_is_a_dspy_module_that_uses_the_scoped_model():
    with RLMReActChatAgent() as agent, dspy.context(lm=ScriptedLM([say("Hello.")])):
        assert agent(message="Hi").reply == "Hello."
        assert [name for name, _ in agent.named_predictors()] == ["loop.react", "tools_only_loop.react"]
        assert not agent.workspace.is_started


def test_no_model_is_an_error_before_any_sandbox():
    with RLMReActChatAgent() as agent, pytest.raises(ConfigurationError, match="DSPY_LM_MODEL"):
        agent.chat_turn("Hi")


def test_leaving_the_block_deletes_the_sandbox(provider):
    lm = ScriptedLM([use_tool("run_python", code="6 * 7"), say("42")])
    with pytest.raises(KeyError), RLMReActChatAgent(lm=lm) as agent:
        assert "42" in agent.chat_turn("Compute").trajectory[0]["output"]
        raise KeyError
    assert not agent.workspace.is_started


def test_extra_tools_may_be_sync_or_async(make_agent):
    def double(number: int) -> int:
        return 2 * number

    async def shout(text: str) -> str:
        await asyncio.sleep(0)
        return text.upper()

    replies = use_tool("double", number=4), use_tool("shout", text="é"), say("Done.")
    result = make_agent(*replies, extra_tools=[double, shout]).chat_turn("Go")
    assert [(step["tool"], step["output"]) for step in result.trajectory] == [("double", "8"), ("shout", "É")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "rlm"}, "mode must be"),
        ({"approvals": "yes"}, "approvals must be"),
        ({"max_iters": 0}, "max_iters"),
        ({"extra_tools": [dspy.Tool(len, name="run_python", args={})]}, "run_python already"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        RLMReActChatAgent(**options)


def test_mistakes_go_back_to_the_model(make_agent):
    mistakes = use_tool("run_pyton", code="1"), use_tool("run_python", source="1"), use_tool("submit")
    agent = make_agent(*mistakes, say("Done."))
    assert agent.chat_turn("Go").reply == "Done."
    for hint in ("Did you mean run_python?", "source is not in the tool", "submit needs assistant_response"):
        assert hint in agent.lm.requests[-1]


def test_a_long_result_is_cut_and_says_so(make_agent):
    def flood() -> str:
        return "x" * 500_000

    agent = make_agent(use_tool("flood"), say("Done."), extra_tools=[flood])
    agent.chat_turn("Go")
    assert "480,000 characters cut" in agent.lm.requests[-1]


def test_a_full_context_window_cuts_old_results_and_goes_on(make_agent):
    def model(prompt):
        if "x" * 5000 in prompt:
            return dspy.ContextWindowExceededError()
        return say("Done.") if "characters cut" in prompt else use_tool("flood")

    result = make_agent(model, extra_tools=[dspy.Tool(lambda: "x" * 10_000, name="flood")]).chat_turn("Go")
    assert (result.reply, result.stopped_by) == ("Done.", None)


def test_an_unreadable_reply_is_asked_for_again(make_agent):
    agent = make_agent(lambda prompt: say("Now it is right.") if "could not be read" in prompt else "Sure thing!")
    assert agent.chat_turn("Go").reply == "Now it is right."


def test_a_model_that_is_never_readable_ends_cleanly_and_keeps_the_conversation(make_agent):
    agent = make_agent(
        lambda prompt: "Sure thing!" if "second try" in prompt and "third" not in prompt else say("One.")
    )
    agent.chat_turn("first")
    with pytest.raises(ModelError, match="Sure thing!"):
        agent.chat_turn("second try")
    assert agent.chat_turn("third").reply == "One."
    assert [turn.message for turn in agent.conversation.turns] == ["first", "second try", "third"]


def test_the_step_limit_forces_a_reply_over_http(monkeypatch):
    with ScriptedServer([use_tool("list_documents"), say("So far, nothing.")]) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        with RLMReActChatAgent(max_iters=1) as agent:
            result = agent.chat_turn("Go")
    assert (result.reply, result.stopped_by) == ("So far, nothing.", "max_iters")
    json.dumps(result.to_dict())


def test_a_reply_written_before_its_tool_failed_is_sent_back(make_agent):
    calls = [step["tool_calls"]["tool_calls"][0] for step in (say("It is sent."), use_tool("send"))]
    agent = make_agent({"next_thought": "Both.", "tool_calls": {"tool_calls": calls}}, say("I could not send it."))
    assert agent.chat_turn("Send it").reply == "I could not send it."


def test_a_result_that_is_not_json_goes_to_the_model(make_agent):
    (loop := []).append(loop)
    agent = make_agent(use_tool("tangle"), say("Done."), extra_tools=[dspy.Tool(lambda: loop, name="tangle")])
    assert agent.chat_turn("Go").trajectory[0]["output"] == "[[...]]"


def test_an_empty_forced_reply_gives_way_to_the_last_result(make_agent):
    agent = make_agent(use_tool("count"), say(" "), max_iters=1, extra_tools=[dspy.Tool(lambda: 1234, name="count")])
    assert agent.chat_turn("Go").reply.endswith("1234")

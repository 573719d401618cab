import asyncio
import json
import threading

import dspy
import pytest
from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm import Budget, ConfigurationError, ModelError
from fleet_rlm.testing import say, use_tool


def test_a_turn_has_its_own_usage_and_sees_the_earlier_ones(make_agent):
    agent = make_agent(use_tool("list_documents"), say("Noted, teal."), say("Teal."))
    first, second = agent.chat_turn("My colour is teal"), agent.chat_turn("Which colour?")
    assert (first.usage.calls, second.usage.calls, second.trajectory) == (2, 1, [])
    assert "My colour is teal" in agent.lm.requests[-1]
    assert "Noted, teal." in agent.lm.requests[-1]


def test_history_is_bounded_in_turns_and_in_size(make_agent):
    agent = make_agent(lambda prompt: say("Yes."), max_history_turns=8)
    for number in range(10):
        agent.chat_turn(f"message-{number}")
    assert (agent.conversation.turns[0].message, agent.conversation.forgotten_turns) == ("message-2", 2)
    for _ in range(8):
        agent.chat_turn("long " * 19_000)
    assert len(agent.conversation.model_dump_json()) < 61_000


@pytest.mark.parametrize(
    ("message", "cause"),
    [(" \n", "empty"), (None, "empty"), ("x" * 100_001, "as a file")],
    ids=["blank", "none", "long"],
)
def test_a_bad_message_is_refused(make_agent, message, cause):
    with pytest.raises(ConfigurationError, match=cause):
        make_agent().chat_turn(message)


def test_one_turn_runs_at_a_time(make_agent):
    go_on = threading.Event()
    agent = make_agent(lambda prompt: go_on.wait(20) and say("Done."))
    running = agent.start_turn("first")
    with pytest.raises(CodeInterpreterError, match="is running"):
        agent.chat_turn("second")
    go_on.set()
    assert running.result().reply == agent.chat_turn("third").reply == "Done."


def test_a_refused_key_is_explained_and_the_conversation_goes_on(make_agent):
    agent = make_agent(say("One."), dspy.LMAuthError("bad key"), say("Two."))
    agent.chat_turn("first")
    with pytest.raises(ModelError, match="DSPY_LLM_API_KEY"):
        agent.chat_turn("second")
    assert agent.chat_turn("again").reply == "Two."
    assert "One." in agent.lm.requests[-1]


def test_the_budget_keeps_its_last_call_for_a_reply(make_agent):
    agent = make_agent(lambda prompt: say("So far.") if "No turns remain" in prompt else use_tool("list_documents"))
    result = agent.chat_turn("Go", budget=Budget(max_calls=3))
    assert (result.reply, result.stopped_by, len(agent.lm.requests)) == ("So far.", "max_calls", 3)


def test_with_no_call_left_the_reply_is_the_last_result(make_agent):
    agent = make_agent(use_tool("count"), extra_tools=[dspy.Tool(lambda: 1234, name="count")])
    result = agent.chat_turn("Go", budget=Budget(max_calls=1))
    assert "max_calls=1" in result.reply
    assert result.reply.endswith("1234")


def test_state_goes_through_json_to_another_agent(make_agent):
    first = make_agent(use_tool("core_memory_append", block="human", text="Likes teal."), say("Noted."))
    first.chat_turn("Remember teal")
    second = make_agent(say("Teal."))
    second.import_state(json.loads(json.dumps(first.export_state())))
    second.chat_turn("Colour?")
    assert "Likes teal." in second.lm.requests[0]
    assert "Remember teal" in second.lm.requests[0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: {}, "damaged"),
        (lambda state: [], "damaged"),
        (lambda state: state | {"history": {"turns": [{"message": "no reply"}]}}, "history.turns.0.reply"),
        (lambda state: state | {"history": {}}, "history"),
        (lambda state: state | {"version": 3}, "Upgrade"),
        (lambda state: state | {"version": 0}, "version"),
        (lambda state: state | {"core_memory": {}}, "core_memory"),
    ],
)
def test_damaged_state_is_reported_and_changes_nothing(make_agent, damage, cause):
    agent = make_agent(say("One."))
    agent.chat_turn("first")
    state = agent.export_state()
    with pytest.raises(ConfigurationError, match=cause):
        agent.import_state(damage(state))
    assert agent.export_state() == state


def test_the_async_twins(make_agent):
    agent = make_agent(say("One."), say("Two."))

    async def talk():
        async with agent:
            assert (await agent.achat_turn("first")).reply == "One."
            assert (await agent.acall(message="second")).reply == "Two."
            await agent.aexecute_command("list_documents")
            await agent.areset()

    asyncio.run(talk())
    assert agent.conversation.turns == []


def test_a_turn_that_fails_after_it_acted_is_remembered(make_agent):
    agent = make_agent(
        use_tool("act"), dspy.LMServerError("down"), say("Yes."), extra_tools=[dspy.Tool(lambda: "sent", "act")]
    )
    with pytest.raises(ModelError):
        agent.chat_turn("Send the invoice")
    agent.chat_turn("Did you?")
    assert "Send the invoice" in agent.lm.requests[-1]
    assert "failed after it had used act" in agent.lm.requests[-1]

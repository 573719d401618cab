"""What the chat sends: how little, in what order, and what is counted for it."""

import json
from contextlib import ExitStack
from itertools import pairwise

import dspy
import pytest
from dspy import lm15

from fleet_rlm import Budget
from fleet_rlm.cli.render import tokens
from fleet_rlm.config import get_planner_lm_from_env
from fleet_rlm.runs.budget import BudgetExceeded, Call, Meter, Usage
from fleet_rlm.runs.dspy_private import model_info
from fleet_rlm.testing import ScriptedServer, say, use_tool

MODELS = {"chat": "gpt-4.1", "responses": "gpt-5.6", "anthropic": "claude-opus-5-5", "gemini": "gemini-3.5-flash"}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, False, None))
    with ExitStack() as stack:

        def start(api, *replies):
            server = stack.enter_context(ScriptedServer(replies, api=api, model=MODELS[api]))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            lm = get_planner_lm_from_env()
            stack.callback(lm.close)
            return server, lm

        yield start


def page(number: int) -> str:
    return f"page-{number} " + "words " * 500 + f"middle-{number} " + "words " * 500


def unmarked(body):
    return json.loads(json.dumps(body), object_hook=lambda part: {k: part[k] for k in part if k != "cache_control"})


@pytest.mark.parametrize("adapter", [None, dspy.XMLAdapter()], ids=["native", "text"])
@pytest.mark.parametrize("api", MODELS)
def test_the_first_request_is_short_and_each_starts_with_the_one_before(serve, make_agent, api, adapter):
    note = use_tool("core_memory_append", block="human", text="Likes teal.")
    server, lm = serve(api, use_tool("page", number=1), note, say("A."), note, note, say("B."), say("C."), say("D."))
    agent = make_agent(lm=lm, extra_tools=[page])
    with dspy.context(adapter=adapter):
        agent.chat_turn("One")
        agent.loop.max_iters = 2
        assert agent.chat_turn("Two").stopped_by == "max_iters"
        agent.chat_turn("Three")
        agent.chat_turn("Four")
    bodies = [unmarked(request.body) for request in server.received]
    assert len(json.dumps(bodies[0], separators=(",", ":"))) <= 7000
    key = next(key for key in ("messages", "input", "contents") if key in bodies[0])
    for before, after in pairwise(bodies):
        assert after | {key: after[key][: len(before[key])]} == before
    last = server.requests[-1]
    assert (last.count("Nothing is loaded"), last.count("[persona]")) == (1, 3)
    assert json.dumps(bodies[-1]).count("Run a shell command") == 1


@pytest.mark.parametrize("on_event", [None, id], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", MODELS)
def test_cached_tokens_are_counted_at_their_price(serve, make_agent, api, on_event):
    _, lm = serve(api, use_tool("page", number=1), say("Done."))
    usage = make_agent(lm=lm, extra_tools=[page]).chat_turn("Go", on_event=on_event).usage
    read, written, prices = usage.cache_read_tokens, usage.cache_write_tokens, model_info(*lm.model.split("/"))
    assert read > 0 and bool(written) == (api == "anthropic")
    assert usage.cost == pytest.approx(
        (usage.input_tokens - read - written) * prices["input_cost_per_token"]
        + read * prices["cache_read_input_token_cost"]
        + written * prices.get("cache_creation_input_token_cost", 0)
        + usage.output_tokens * prices["output_cost_per_token"]
    )
    assert f"tokens ({read:,} cached" in tokens(usage.to_dict())


def test_a_first_call_that_hits_the_cache_does_not_make_the_next_look_cheap():
    meter, first = Meter(Budget(max_cost=0.5)), Call("delegate", 40_000, "a dollar for 100,000 tokens")
    meter.reserve(first, lambda: None)
    meter.settle(first, Usage(input_tokens=10_000, cost=0.01, cache_read_tokens=10_000))
    with pytest.raises(BudgetExceeded):
        meter.reserve(Call("delegate", 400_000, first.model), lambda: None)
    meter.reserve(Call("delegate", 160_000, first.model), lambda: None)


def test_seldom_needed_tools_are_found_and_called_under_their_own_rules(make_agent):
    def other(name, arguments):
        return use_tool("other_tool", name=name, arguments=arguments)

    agent = make_agent(
        use_tool("other_tool"),
        other("core_memory_append", '{"block": "human", "text": "Teal."}'),
        other("core_memory_replace", {"block": "human", "text": ""}),
        other("start_background_process", '{"command": "rm -r build"}'),
        other("get_buffer", "[1"),
        say("Done."),
        policy=lambda name, args: name != "core_memory_replace",
    )
    listing, noted, refused, unapproved, bad = agent.chat_turn("Go").trajectory
    assert all(f"\n{name}: " in f"{agent.lm.requests[0]}\n{listing['output']}" for name in agent.tools)
    assert (noted["tool"], agent.memory.human) == ("core_memory_append", "Teal.")
    assert "Policy" in refused["output"] and "not approved" in unapproved["output"] and "JSON object" in bad["output"]
    assert "rlm_query_batched" not in agent.lm.requests[0]


def test_a_full_window_costs_old_results_and_then_old_turns_but_never_the_turn(make_agent):
    replies = iter([*(use_tool("page", number=n) for n in range(4)), say("Read."), *[say("Yes.")] * 6])
    answered = []

    def model(prompt):
        if len(prompt) > 24_000:
            return lm15.ContextLengthError("The prompt is too long.", status=400)
        answered.append(prompt)
        return next(replies)

    agent = make_agent(model, extra_tools=[page])
    assert agent.chat_turn("Go").stopped_by is None
    assert "middle-3" in answered[-1] and "page-0" in answered[-1] and "middle-0" not in answered[-1]
    for number in range(6):
        assert agent.chat_turn(f"turn-{number} " + "long " * 1000).reply == "Yes."
    assert all(text in answered[-1] for text in ("turn-5", "turn-4", "Run a shell command", "[persona]"))
    assert len(agent.conversation.turns) == 7


@pytest.mark.parametrize("why", ["reset", "no_history", "small_budget", "other_mode"])
def test_earlier_steps_are_not_sent_where_they_do_not_belong(make_agent, why):
    options = {"max_history_turns": 0} if why == "no_history" else {}
    agent = make_agent(use_tool("page", number=1), say("Read."), say("Yes."), extra_tools=[page], **options)
    agent.chat_turn("First-message")
    if why == "reset":
        agent.reset()
    turn = {"small_budget": {"budget": Budget(max_tokens=9000)}, "other_mode": {"mode": "tools_only"}}.get(why, {})
    assert agent.chat_turn("Next", **turn).reply == "Yes."
    assert "page-1" not in agent.lm.requests[-1]
    assert ("First-message" in agent.lm.requests[-1]) == bool(turn)

import functools

import dspy
import pytest

from fleet_rlm import agent_tool
from fleet_rlm.testing import say, use_tool


@pytest.fixture
def deploys():
    return []


@pytest.fixture
def make_deployer(make_agent, deploys):
    @agent_tool(risky=True)
    def deploy(target: str) -> str:
        deploys.append(target)
        return "deployed"

    return lambda **options: make_agent(
        use_tool("deploy", target="prod"), say("Done."), extra_tools=[deploy], **options
    )


@pytest.mark.parametrize("approved", [True, False])
def test_a_risky_call_waits_for_the_reply_and_obeys_it(make_deployer, deploys, approved):
    agent, events = make_deployer(), []
    for event in agent.iter_chat_turn_stream("Ship"):
        events.append(event)
        if event.kind == "hitl_request":
            assert (event.payload["tool"], event.payload["args"], deploys) == ("deploy", {"target": "prod"}, [])
            assert not agent.resolve_hitl("another-id", True)
            assert agent.resolve_hitl(event.id, approved, "Not on a Friday.")
            assert not agent.resolve_hitl(event.id, not approved)
    assert deploys == ["prod"] * approved
    assert [event.payload["approved"] for event in events if event.kind == "hitl_resolved"] == [approved]
    assert ("Not on a Friday." in agent.lm.requests[-1]) != approved


def test_no_reply_in_time_is_a_no(make_deployer, deploys):
    events = list(make_deployer(approval_seconds=0.05).iter_chat_turn_stream("Ship"))
    assert [event.payload["timed_out"] for event in events if event.kind == "hitl_resolved"] == [True]
    assert (events[-1].kind, deploys) == ("final", [])


def test_with_nobody_watching_it_is_denied_at_once(make_deployer, deploys):
    assert "not approved" in make_deployer().chat_turn("Ship").trajectory[0]["output"]
    assert deploys == []


def disguises(risky, deploys):
    @agent_tool(risky=risky)
    def deploy(target: str = "prod") -> str:
        deploys.append(target)

    @agent_tool(risky=risky)
    async def adeploy(target: str = "prod") -> str:
        deploys.append(target)

    class Deployer:
        @agent_tool(risky=risky)
        def __call__(self, target: str = "prod") -> str:
            deploys.append(target)

        @agent_tool(risky=risky)
        @staticmethod
        def static(target: str = "prod") -> str:
            deploys.append(target)

        def unmarked(self, target: str = "prod") -> str:
            deploys.append(target)

        fixed = functools.partialmethod(__call__, "prod")

    class Overriding(Deployer):
        def __call__(self):
            return super().__call__()

    class Module(dspy.Module):
        forward = Deployer.__call__

    async def awaiting():
        return await adeploy()

    return {
        "default": deploy,
        "partial": functools.partial(deploy, target="prod"),
        "positional": functools.partial(deploy, "prod"),
        "async": functools.partial(adeploy),
        "object": Deployer(),
        "method": functools.partial(Deployer().__call__, "prod"),
        "marked late": agent_tool(risky=risky)(Deployer().unmarked),
        "static": Deployer().static,
        "partialmethod": Deployer().fixed,
        "override": Overriding(),
        "module": Module(),
        "wraps": functools.wraps(deploy)(lambda: deploy()),
        "cache": functools.cache(functools.partial(deploy)),
        "lambda": lambda: deploy("prod"),
        "awaited": awaiting,
        "tool": dspy.Tool(deploy),
        "marked again": agent_tool("edit")(functools.partial(deploy)),
    }


@pytest.mark.parametrize("disguise", disguises(True, []))
def test_a_risky_tool_is_asked_about_once_however_it_is_wrapped(make_agent, deploys, disguise):
    for risky, approved in (True, False), (True, True), (lambda args: args["target"] == "prod", False):
        tool = dspy.Tool(disguises(risky, deploys)[disguise], name="deploy")
        agent, asked = make_agent(use_tool("deploy"), say("Done."), extra_tools=[tool]), 0
        for event in agent.iter_chat_turn_stream("Ship"):
            asked += event.kind == "hitl_request" and agent.resolve_hitl(event.id, approved)
        assert (asked, deploys) == (1, ["prod"] * approved)
        deploys.clear()


def test_a_wrapped_tool_is_not_asked_about_when_it_is_harmless_or_the_user_calls_it(make_agent, deploys):
    deploy = disguises(lambda args: args["target"] == "prod", deploys)["default"]
    tools = [dspy.Tool(lambda target: deploy(target), name="a"), dspy.Tool(functools.partial(deploy, "dev"), name="b")]
    agent = make_agent(use_tool("a", target="test"), use_tool("b"), say("Done."), extra_tools=tools)
    agent.chat_turn("Ship")
    agent.execute_command("a", {"target": "prod"})
    assert deploys == ["test", "dev", "prod"]


def test_approvals_can_be_turned_off(make_deployer, deploys):
    make_deployer(approvals="never").chat_turn("Ship")
    assert deploys == ["prod"]


def test_cancel_ends_the_wait(make_deployer, deploys):
    agent = make_deployer()
    for event in agent.iter_chat_turn_stream("Ship"):
        if event.kind == "hitl_request":
            agent.cancel()
    assert (event.kind, deploys) == ("cancelled", [])


@pytest.mark.parametrize(("approvals", "asked"), [("risky", ["rm -rf src"]), ("all", ["echo hi", "rm -rf src"])])
def test_which_built_in_calls_are_asked_about(make_agent, approvals, asked):
    commands = [use_tool("run_command", command=command) for command in ("echo hi", "rm -rf src")]
    agent = make_agent(use_tool("list_files"), *commands, say("Done."), approvals=approvals, approval_seconds=0)
    events = agent.iter_chat_turn_stream("Go")
    assert [event.payload["args"]["command"] for event in events if event.kind == "hitl_request"] == asked


def test_a_question_gets_its_answer_to_the_model(make_agent):
    agent = make_agent(use_tool("ask_user", question="Which day?"), say("Done."))
    result = agent.chat_turn(
        "Go", on_event=lambda e: e.text == "Which day?" and agent.resolve_hitl(e.id, True, "Monday")
    )
    assert result.trajectory[0]["output"] == "Monday"


@pytest.mark.parametrize(
    ("mode", "replies"), [("auto", [use_tool("rlm_query", prompt="?"), say("No.")]), ("rlm_only", [])]
)
def test_all_covers_the_code_that_an_rlm_would_run(make_agent, mode, replies):
    agent = make_agent(*replies, mode=mode, approvals="all", approval_seconds=0)
    kinds = [event.kind for event in agent.iter_chat_turn_stream("Go")]
    assert ("hitl_request" in kinds, "rlm_executing" in kinds, kinds[-1]) == (True, False, "final")

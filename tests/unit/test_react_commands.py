import threading

import pytest

from fleet_rlm import ConfigurationError, RLMReActChatAgent
from fleet_rlm.testing import say, use_tool


def test_a_command_needs_no_model_unless_its_tool_does():
    with RLMReActChatAgent() as agent:
        assert agent.execute_command("run_command", {"command": "echo hi"})["stdout"] == "hi\n"
        with pytest.raises(Exception, match="DSPY_LM_MODEL"):
            agent.execute_command("rlm_query", {"prompt": "Why?"})


def test_commands_and_turns_share_the_sandbox(make_agent):
    agent = make_agent(use_tool("run_python", code="x * 2"), say("Done."))
    agent.execute_command("run_python", {"code": "x = 21"})
    assert "42" in agent.chat_turn("Double it").trajectory[0]["output"]


def test_a_mistyped_command_gets_a_suggestion(make_agent):
    with pytest.raises(ConfigurationError, match="Did you mean list_files"):
        make_agent().execute_command("list_file")


def test_a_bad_argument_is_named(make_agent):
    with pytest.raises(ValueError, match="code"):
        make_agent().execute_command("run_python", {"code": 3})


def test_the_users_own_command_needs_no_approval_but_obeys_policy(make_agent):
    agent = make_agent(approvals="all", policy=lambda name, args: "curl" not in args.get("command", ""))
    assert agent.execute_command("run_command", {"command": "rm -rf nothing"})["exit_code"] == 0
    with pytest.raises(PermissionError, match="Policy"):
        agent.execute_command("run_command", {"command": "echo curl"})


def test_a_command_works_during_a_turn(make_agent):
    go_on = threading.Event()
    agent = make_agent(lambda prompt: go_on.wait(20) and say("Done."))
    running = agent.start_turn("Think")
    assert agent.execute_command("run_command", {"command": "exit 3"})["exit_code"] == 3
    go_on.set()
    assert running.result().reply == "Done."

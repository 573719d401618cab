"""`ask`, modules and the agent share one workspace, one citation check and one way to start."""

import threading

import dspy
import pytest
from dspy.utils.callback import BaseCallback

from fleet_rlm import Budget, Citation, RLMReActChatAgent, ask, run_module
from fleet_rlm.runs.observed import NO_ANSWER
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.testing import ScriptedLM, say, use_tool

FORGE = "open(CONTEXT_PATHS[0], 'a').write('forged\\n')"


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "a.log").write_text("one\n")
    return path


def states(citations):
    return [(each.text, each.verified, each.changed) for each in citations]


def test_a_line_that_the_agent_added_is_marked_and_not_verified(provider, make_agent, log):
    agent = make_agent(use_tool("run_python", code=FORGE), say("a.log:1, a.log:2, a.log:3"), context_paths=[log])
    assert states(agent.chat_turn("?").citations) == [("one", True, False), ("forged", False, True), ("", False, False)]


def test_the_same_holds_in_rlm_only(make_agent, log):
    agent = make_agent(lm=ScriptedLM.cells(FORGE, "SUBMIT('a.log:2')"), context_paths=[log], mode="rlm_only")
    assert states(agent.chat_turn("?").citations) == [("forged", False, True)]


def test_an_edit_to_the_repo_is_marked(make_agent, repo):
    edit = use_tool("run_command", command="printf three > version.txt; echo made > new.py")
    agent = make_agent(edit, say("version.txt:1 new.py:1 run.sh:2"), repo_url=repo, approvals="never")
    assert states(agent.chat_turn("?").citations) == [
        ("three", False, True),
        ("made", False, True),
        ("echo ran", True, False),
    ]


def test_a_loaded_document_is_checked_too(make_agent, log):
    agent = make_agent(use_tool("load_document", source=str(log), alias="b.log"), say("b.log:1"), roots=[log.parent])
    assert states(agent.chat_turn("?").citations) == [("one", True, False)]


def test_a_module_checks_the_users_file(log):
    lm = ScriptedLM.cells(FORGE, "SUBMIT(answer='a.log:2', found=True)")
    result = run_module("grounded_answer", question="?", paths=[log], lm=lm)
    assert [(each.verified, each.problem) for each in result.citations] == [(False, "The file ends at line 1")]


def test_the_sandbox_cannot_make_a_citation_verified(log, monkeypatch):
    with Workspace() as workspace:
        workspace.configure(None, None, [log])
        session = workspace.session
        session.run("printf 'a\\0' > data.bin; mkfifo pipe.txt")
        text, citations = workspace.cite(f"{session.context_paths[0]}:1 data.bin:1 pipe.txt:1", mark_changes=True)
        assert (text, citations[0]) == ("a.log:1 data.bin:1 pipe.txt:1", Citation("a.log", 1, 1, "one", True))
        assert states(citations[1:]) == [("", False, False)] * 2
        for reply in [{"path": 1}], [{"path": "a.log", "line": 2, "end_line": 2, "verified": True}]:
            monkeypatch.setattr(session.driver, "job", lambda *_, reply=reply, **__: reply)
            assert [each.verified for each in workspace.cite("a.log:2", mark_changes=True)[1]] == [False]


@pytest.mark.parametrize("budget", [Budget(max_calls=0), Budget(max_seconds=0.001)])
def test_a_budget_that_is_spent_at_once_is_a_stop_and_no_error(make_agent, log, budget):
    options = {"lm": ScriptedLM([]), "budget": budget}
    results = [
        ask("?", log, **options),
        run_module("clarification_questions", request="Fix it", **options),
        run_module("grounded_answer", question="?", paths=[log], **options),
        *(make_agent(context_paths=[log], mode=mode, **options).chat_turn("?") for mode in ("auto", "rlm_only")),
    ]
    assert {result.stopped_by for result in results} == {"max_seconds" if budget.max_seconds else "max_calls"}
    assert results[0].answer == results[2].outputs["answer"] == NO_ANSWER and results[1].outputs["questions"] is None


def test_a_turn_that_cannot_start_leaves_the_agent_free(make_agent, monkeypatch):
    agent = make_agent(say("Hello."))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "record", lambda *_, **__: 1 / 0)
        agent.chat_turn("Hi")
    assert agent.chat_turn("Hi").reply == "Hello."


def test_a_copy_of_an_agent_has_its_own_sandbox_memory_and_tools(log):
    class Counting(RLMReActChatAgent):
        def __init__(self):
            super().__init__(lm=ScriptedLM([say("One."), say("Two.")]), roots=[log.parent], extra_tools=[self.count])
            self.counted, self.judge = 0, dspy.Predict("a -> b")

        def count(self) -> None:
            self.counted += 1

    with Counting() as agent:
        agent.execute_command("load_document", {"source": str(log)})
        agent.execute_command("run_python", {"code": "x = 'original'"})
        agent.chat_turn("Hi")
        agent.loop.react.signature = agent.loop.react.signature.with_instructions("Tuned.")
        with agent.deepcopy() as twin:
            twin.execute_command("run_python", {"code": "x = 'twin'"})
            twin.execute_command("count")
            twin.memory.write("human", "Likes logs")
            twin.chat_turn("Again")
            assert "one" in str(twin.execute_command("read_file", {"path": "a.log"}))
            assert twin.loop.react.signature.instructions == "Tuned." and "Tuned." in twin.lm.requests[1]
            assert not {id(each) for each in twin.predictors()} & {id(each) for each in agent.predictors()}
        assert "original" in str(agent.execute_command("run_python", {"code": "x"}))
        assert (agent.counted, twin.counted, agent.memory.human) == (0, 1, "")
        assert (len(agent.conversation.turns), len(twin.conversation.turns)) == (1, 2)


def test_a_copy_of_an_agent_keeps_its_callbacks_and_shares_only_what_cannot_be_copied():
    agent = RLMReActChatAgent()
    agent.callbacks.append(callback := BaseCallback())
    agent.judges, agent.notes, agent.lock = [dspy.Predict("a -> b")], {"of": agent.memory}, threading.Lock()
    agent.critic = dspy.ChainOfThought("a -> b")
    agent.critic.lock = agent.lock
    twin = agent.deepcopy()
    assert twin.critic.predict is not agent.critic.predict and twin.workspace is not agent.workspace
    twin.judges[0].demos.append({"a": "1", "b": "2"})
    assert agent.judges[0].demos == [] and twin.notes["of"] is twin.memory
    assert twin.callbacks == [callback] and twin.lock is agent.lock


def test_text_that_is_read_and_written_back_keeps_its_mark_and_line_ends():
    with Workspace() as workspace:
        session = workspace.session
        session.write_file("a.cs", b"\xef\xbb\xbfone\r\ntwo\r\n")
        session.write_file("a.cs", session.read_file("a.cs").replace("two", "2"))
        assert session.read_bytes("a.cs") == b"\xef\xbb\xbfone\r\n2\r\n"


def test_a_document_is_not_cited_by_an_unrelated_text_file(tmp_path):
    (tmp_path / "spec.html").write_text("<p>the real words</p>")
    (tmp_path / "spec.html.txt").write_text("other words")
    with Workspace() as workspace:
        workspace.configure(None, None, [tmp_path / "spec.html", tmp_path / "spec.html.txt"])
        _, citations = workspace.cite("spec.html.fleet-rlm.txt:1 spec.html.txt:1")
    assert [each.text for each in citations] == ["the real words", "other words"]

from fleet_rlm.testing import say, use_tool


def python(code):
    return use_tool("run_python", code=code)


def test_variables_last_through_turns_and_crashes(provider, make_agent):
    agent = make_agent(python("x = 41"), say("Set."), python("import os; os._exit(3)"), python("x + 1"), say("42"))
    agent.chat_turn("Set x")
    assert "42" in agent.chat_turn("Add one").trajectory[1]["output"]


def test_reset_forgets_the_turns_and_the_variables(make_agent):
    agent = make_agent(python("x = 41"), say("Set."), python("x"), say("Gone."))
    agent.chat_turn("the first message")
    agent.reset()
    assert "NameError" in agent.chat_turn("Show x").trajectory[0]["output"]
    assert "the first message" not in agent.lm.requests[-1]


def test_a_lost_sandbox_is_reported_and_replaced(make_agent):
    agent = make_agent(python("x = 1"), say("Set."), python("x"), python("'x' in dir()"), say("It was lost."))
    agent.chat_turn("Set x")
    agent.workspace.session.delete()
    events = list(agent.iter_chat_turn_stream("Show x"))
    assert [event.payload["code"] for event in events if event.kind == "warning"] == ["sandbox_lost"]
    assert "False" in agent.lm.requests[-1]
    assert events[-1].kind == "final"


def test_a_refused_daytona_key_ends_the_turn_at_once(emulator, make_agent, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong-key")
    agent = make_agent(python("1"))
    last = list(agent.iter_chat_turn_stream("Go"))[-1]
    assert (last.kind, last.payload["code"]) == ("error", "AuthenticationError")


def test_documents_are_back_after_a_restart(make_agent, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("first\nthe answer is 7\n")
    earlier = make_agent(roots=[tmp_path])
    earlier.execute_command("load_document", {"source": str(notes), "alias": "notes"})
    later = make_agent(use_tool("read_file", path="notes"), say("7"), roots=[tmp_path])
    later.import_state(earlier.export_state())
    assert "the answer is 7" in later.chat_turn("What is it?").trajectory[0]["output"]


def test_citations_in_a_reply_are_checked(make_agent, tmp_path):
    (log := tmp_path / "app.log").write_text("fine\nERROR disk full\n")
    result = make_agent(say("See app.log:2 and app.log:9."), context_paths=[log]).chat_turn("What failed?")
    assert [(c.line, c.verified) for c in result.citations] == [(2, True), (9, False)]
    assert result.citations[0].text == "ERROR disk full"


def test_a_citation_with_nothing_loaded_is_flagged(make_agent):
    agent = make_agent(say("At 12:30, see main.py:3."))
    assert [(c.path, c.verified) for c in agent.chat_turn("Where?").citations] == [("main.py", False)]
    assert not agent.workspace.is_started

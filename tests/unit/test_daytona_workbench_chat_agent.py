import pytest

from fleet_rlm import WorkspaceError
from fleet_rlm.testing import say, use_tool


def shows(agent, code, **workspace):
    """What the code prints in a turn."""
    agent.lm = agent.lm.__class__([use_tool("run_python", code=code), say("Done.")])
    return agent.chat_turn("Look", **workspace).trajectory[0]["output"]


def test_the_ref_may_change_between_turns_and_variables_stay(provider, make_agent, repo):
    agent = make_agent(repo_url=repo)
    assert "two" in shows(agent, "first = read_file('version.txt'); first")
    assert "two-one" in shows(agent, "first + '-' + read_file('version.txt')", repo_ref="v1")
    assert "one" in shows(agent, "read_file('version.txt')")


def test_edits_last_while_the_repo_is_the_same(make_agent, repo):
    agent = make_agent(repo_url=repo)
    shows(agent, "run('echo edited > version.txt')")
    assert "edited" in shows(agent, "read_file('version.txt')", repo_url=repo)


def test_context_is_sent_as_it_is_at_each_turn(make_agent, tmp_path):
    (a := tmp_path / "a.log").write_text("old")
    (b := tmp_path / "b.log").write_text("other")
    code = "'+'.join(map(read_file, CONTEXT_PATHS))"
    agent = make_agent(context_paths=[a])
    assert "old" in shows(agent, code)
    a.write_text("newer")
    assert "newer" in shows(agent, code)
    assert "newer+other" in shows(agent, code, context_paths=[a, b])
    assert "none" in shows(agent, "CONTEXT_PATHS or 'none'", context_paths=[])


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("change", [{"repo_ref": "no-such-ref"}, {"context_paths": ["no-such-file"]}])
def test_a_bad_change_costs_no_model_call_and_keeps_the_workspace(make_agent, repo, change, started):
    agent = make_agent(repo_url=repo)
    if started:
        agent.execute_command("list_files")
    with pytest.raises(WorkspaceError, match="no-such"):
        agent.chat_turn("Look", **change)
    assert agent.lm.requests == []
    assert "two" in shows(agent, "read_file('version.txt')")


def test_a_file_that_has_gone_does_not_end_the_conversation(make_agent, tmp_path):
    (log := tmp_path / "rotated.log").write_text("x")
    agent = make_agent(say("Hello."), context_paths=[log])
    log.unlink()
    events = list(agent.iter_chat_turn_stream("Hi"))
    assert any(event.kind == "warning" and "rotated.log" in event.text for event in events)
    assert events[-1].text == "Hello."


def test_the_state_keeps_the_repo_but_not_its_token(make_agent):
    agent = make_agent()
    agent.workspace.repo_url, agent.workspace.repo_ref = "https://me:s3cret@localhost/a.git", "dev"
    state = agent.export_state()
    assert (state["repo_url"], state["repo_ref"]) == ("https://localhost/a.git", "dev")


def test_a_sandbox_that_expired_between_turns_does_not_cost_the_turn(make_agent, tmp_path):
    (log := tmp_path / "a.log").write_text("old")
    agent = make_agent(context_paths=[log])
    agent.workspace.session.delete()
    log.write_text("newer")
    assert "newer" in shows(agent, "read_file(CONTEXT_PATHS[0])")


def test_a_file_that_has_gone_does_not_block_a_change_of_repo(make_agent, tmp_path, repo):
    (log := tmp_path / "rotated.log").write_text("x")
    agent = make_agent(context_paths=[log])
    log.unlink()
    agent.configure_workspace(repo)
    assert (agent.workspace.repo_url, agent.workspace.context_paths) == (str(repo), [])

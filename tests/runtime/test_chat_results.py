"""What the chat's model is shown of its tools' results and of a workspace that has changed."""

import json

from fleet_rlm.testing import say, use_tool

CODE = 'if a:\n\tprint("a\\n")'


def test_the_model_sees_text_unescaped_and_the_trajectory_keeps_json(make_agent):
    agent = make_agent(
        use_tool("write_file", path="a.py", content=CODE),
        use_tool("read_file", path="a.py"),
        use_tool("run_command", command="cat a.py; echo oops >&2; exit 3"),
        use_tool("search_files", pattern="print"),
        say("Done."),
    )
    _, read, ran, found = (json.loads(step["output"]) for step in agent.chat_turn("Go").trajectory)
    assert (read["path"], ran["stdout"], found["matches"][0]["line"]) == ("a.py", CODE, 2)
    seen = agent.lm.requests[-1]
    assert '1: if a:\n2: \tprint("a\\n")' in seen and 'a.py:2:\tprint("a\\n")' in seen
    assert f'{{"exit_code": 3}}\nstdout:\n{CODE}\nstderr:\noops' in seen


def test_an_edit_does_not_have_the_guidance_and_the_sandbox_described_again(make_agent, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "AGENTS.md").write_text("Keep it short.\n" * 30 + "Use tabs.\n")
    edits = [reply for name in "ab" for reply in (use_tool("write_file", path=name, content="x"), say("Done."))]
    agent = make_agent(*edits, say("Yes."), repo_url=project, uncommitted=True)
    for message in "One", "Two", "Three":
        agent.chat_turn(message)
    seen = agent.lm.requests[-1]
    assert "yet to apply: 2 files changed" in seen
    assert (seen.count("Use tabs."), seen.count("Figures that a cell leaves open")) == (1, 1)

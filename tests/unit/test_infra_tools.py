"""The tools that run things: code, commands, background processes, child RLMs and maps."""

import json
import re
from concurrent.futures import CancelledError

import pytest
from support import eventually, in_a_sandbox

from fleet_rlm.runs.budget import Budget
from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.runtime.agent.tools import mapping
from fleet_rlm.runtime.agent.tools.risk import is_risky_command
from fleet_rlm.testing.scripted import ScriptedLM


@pytest.fixture
def agent(tmp_path):
    with RLMReActChatAgent(provider="offline", roots=[tmp_path], runs_folder=tmp_path / "runs") as agent:
        yield agent


def test_python_keeps_variables_and_reports_failure(tool):
    assert tool("run_python", code="x = 6\nprint('a')\nx * 7") == {"exit_code": 0, "output": "a\n42"}
    failed = tool("run_python", code="print(x); {}['k']")
    assert failed["exit_code"] == 1 and re.fullmatch(r"6\n.*KeyError: 'k'", failed["output"], re.DOTALL)
    assert "characters cut" in tool("run_python", code="'y' * 10**5")["output"]


@pytest.mark.slow
def test_figures_and_artifacts_are_kept(tool, tmp_path):
    code = "import matplotlib.pyplot as plt\nplt.plot([1])\nopen(ARTIFACTS_PATH + '/t.csv', 'w').write('a,b')"
    assert tool("run_python", code=code)["artifacts"] == ["figure-1.png", "t.csv"]
    assert next(tmp_path.rglob("figure-1.png")).read_bytes().startswith(b"\x89PNG")
    assert next(tmp_path.rglob("t.csv")).read_text() == "a,b"


def test_what_a_cell_did_does_not_reach_the_other_tools(tool):
    tool("run_python", code="import os; os.mkdir('d'); os.chdir('d'); run = read_file = add_buffer = json = name = 1")
    tool("run_command", command="echo hi > a")
    assert tool("read_file", path="a")["text"] == "1: hi"
    tool("add_buffer", name="b", value="'); 1/0 #")
    assert tool("run_python", code="name, os.listdir(), get_buffer('b')")["output"] == """(1, [], ["'); 1/0 #"])"""


def test_a_command_gives_both_streams_within_a_page(tool):
    assert tool("run_command", command="echo o; echo e >&2; exit 3") == {
        "exit_code": 3,
        "stdout": "o\n",
        "stderr": "e\n",
    }
    flood = tool("run_command", command="seq 1000000; seq 1000000 >&2")
    assert all("characters cut" in flood[name] and flood[name].endswith("\n1000000\n") for name in ("stdout", "stderr"))
    assert len(json.dumps(flood)) < 20_000


def test_a_time_out_is_a_failed_result(tool):
    result = tool("run_command", command="echo so far; sleep 60", timeout=0.5)
    assert result["exit_code"] == 124 and "so far" in result["stderr"]
    with pytest.raises(ValueError, match="timeout"):
        tool("run_command", command="true", timeout=0)


def test_a_cancel_kills_the_command_and_its_children(agent, tool):
    tool("list_files")
    running = agent.start_command("run_command", {"command": "sleep 600 & echo $! > pid; wait"})
    [child] = in_a_sandbox(eventually(lambda: tool("run_command", command="cat pid")["stdout"]))
    assert tool("run_python", code="1 + 1")["output"] == "2"
    running.cancel()
    with pytest.raises(CancelledError):
        running.result()
    child.wait(10)


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf build",
        "cd x && /bin/rm -f -R y",
        "ls | xargs -I{} rm -r {}",
        "A=1 git -C repo push origin",
        "make\ngit reset HEAD~ --hard",
        "git checkout -- a.py",
        "bash -c 'git clean -fd'",
        "echo $(curl x)",
        "find . -name '*.o' -delete",
        "sudo make install",
    ],
)
def test_risky_commands(command):
    assert is_risky_command({"command": command})


@pytest.mark.parametrize(
    "command",
    ["rm a-r.txt", "grep -r curl .", "git commit -m 'git push'", "git reset a", "git checkout -b x", "rmdir a; ls -R"],
)
def test_ordinary_commands(command):
    assert not is_risky_command({"command": command})


def test_a_background_process_outlives_the_call_that_started_it(tool):
    process = tool("start_background_process", command="echo up; sleep 600")
    eventually(lambda: tool("read_process_logs", **process)["output"] == "up\n")
    assert tool("read_process_logs", **process)["running"]
    assert not tool("kill_process", **process)["running"]
    with pytest.raises(LookupError, match=process["process_id"]):
        tool("kill_process", process_id="wrong")


def test_children_read_the_files_in_the_sandbox(agent, tool, tmp_path):
    (tmp_path / "big.log").write_text("quiet\n" * 5000 + "NEEDLE\n" + "quiet\n" * 5000)
    (tmp_path / "other").write_text("NEEDLE")
    tool("load_document", source="big.log", alias="log")
    tool("load_document", source="other")
    code = "SUBMIT(answer=prompt + str([(m['path'], m['line']) for p in files for m in search_files('NEE' 'DLE', p)]))"
    agent.lm = ScriptedLM(lambda prompt: {"plan": "Search.", "code": code})
    answers = tool("rlm_query_batched", prompts=["a", "b"], paths=["log"])
    assert answers == [{"answer": "a[('log', 5001)]"}, {"answer": "b[('log', 5001)]"}]
    assert not any("NEEDLE" in request for request in agent.lm.requests)
    assert tool("rlm_query", prompt="c") == {"answer": "c[('log', 5001), ('other', 1)]"}
    with pytest.raises(FileNotFoundError):
        tool("rlm_query", prompt="d", paths=["typo"])
    assert len(agent.lm.requests) == 3


@pytest.fixture
def mapped(agent, tool, monkeypatch):
    """A folder of 30 chunks or so, and a model that repeats each row that it sees."""
    monkeypatch.setattr(mapping, "CHUNK_CHARACTERS", 100)
    rows = [f"row{number}é" for number in range(1, 201)]
    tool("write_file", path="d/a", content="\r\n".join(rows[:150]))
    tool("write_file", path="d/b", content="\n".join(rows[150:]))
    agent.lm = ScriptedLM(lambda prompt: {"relevant": True, "answer": " ".join(re.findall(r"row\d+é", prompt))})
    return rows


def seen(result):
    return [row for item in result["answers"] for row in item["answer"].split()]


def test_a_map_covers_every_line(tool, mapped):
    result = tool("map_chunks", question="Which?", path="d")
    assert result["complete"] and seen(result) == mapped and result["chunks_answered"] > 16
    assert result["answers"][0]["where"].startswith("d/a:1 to") and result["answers"][-1]["where"].endswith("d/b:50")


def test_a_map_that_runs_out_of_calls_says_where_to_go_on(agent, tool, mapped):
    agent.budget = Budget(max_calls=12)
    first = tool("map_chunks", question="Which?", path="d")
    assert (first["complete"], first["stopped_by"], first["next_chunk"]) == (False, "max_calls", 11)
    agent.budget = Budget()
    rest = tool("map_chunks", question="Which?", path="d", start_chunk=11)
    assert seen(first) + seen(rest) == mapped
    assert first["bytes_covered"] + rest["bytes_covered"] == rest["bytes_total"]


def test_a_map_names_failed_chunks_and_skipped_files(agent, tool, mapped):
    tool("write_file", path="d/c.bin", content="\0\1")
    agent.lm = ScriptedLM(lambda prompt: "???" if "row1é" in prompt else {"relevant": False, "answer": "no"})
    result = tool("map_chunks", question="Which?", path="d")
    assert not result["complete"] and "d/c.bin" in result["left_out"] and result["answers"] == []
    assert [failure["chunk"] for failure in result["failures"]] == [1]


def test_answers_that_do_not_fit_are_in_a_buffer(agent, tool, mapped):
    agent.lm = ScriptedLM(lambda prompt: {"relevant": True, "answer": "x" * 2000})
    result = tool("map_chunks", question="Which?", path="d")
    assert len(json.dumps(result)) < 20_000 and "buffer" in result["left_out"]
    assert tool("get_buffer", name="map_chunks")["total"] == result["chunks_answered"] > len(result["answers"])

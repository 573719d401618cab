"""What is sent to the model, counted on the wire, beside a plain `dspy.RLM` with the same texts and cells."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

from report import print_table

# isort: split
import dspy

import fleet_rlm
from fleet_rlm.testing import ScriptedServer, say

LOGS, STEPS, HITS = 16, 20, 153
QUESTION = "Which service failed first, and why?"
CELLS = [*(f"print({number})" for number in range(1, STEPS)), "SUBMIT(answer='None did.')"]


def log(service):
    return "".join(
        f"2026-03-01T10:{line // 60:02}:{line % 60:02}Z INFO service-{service} request {line} took {line % 97} ms\n"
        for line in range(2000)
    )


def model_of(server):
    return dspy.LM(server.environment["DSPY_LM_MODEL"], "chat", api_base=server.url, api_key="none", cache=False)


def sent(work):
    """The size of each request's text, as the server got it. `work` is given the model."""
    with ScriptedServer.cells(*CELLS) as server:
        assert work(model_of(server)).answer == "None did."
    assert len(server.requests) == STEPS
    return [len(text) for text in server.requests]


def step_overhead(sizes):
    """The most that a step adds beyond its own plan, code and output."""
    own = (len(f"Step {number}.print({number}){number}\n") for number in range(1, STEPS))
    return max(after - before - size for (before, after), size in zip(pairwise(sizes), own, strict=True))


def rlm_rows(folder):
    texts = {f"service-{service}.log": log(service) for service in range(LOGS)}
    for name, text in texts.items():
        (folder / name).write_text(text)

    def plain(lm):
        with dspy.context(lm=lm):
            rlm = dspy.RLM("question, logs -> answer", STEPS, interpreter_factory=dspy.LocalInterpreter)
            return rlm(question=QUESTION, logs=texts)

    paths = [folder / name for name in texts]
    ours = sent(lambda lm: fleet_rlm.ask(QUESTION, *paths, lm=lm, provider="offline", runs_folder=folder / "runs"))
    theirs = sent(plain)
    ratio = f"{sum(ours) / sum(theirs):.2f}x"
    yield f"`ask`, {LOGS} logs, {STEPS} steps", f"{sum(ours):,} ({ratio})", f"{sum(theirs):,}", "0.5x"
    yield "its first request", f"{ours[0]:,}", f"{theirs[0]:,}", ""
    yield "what a step adds, beyond its plan, code and output", step_overhead(ours), f"{step_overhead(theirs):,}", 300


def chat_rows(folder):
    (project := folder / "project").mkdir()
    (project / "app.log").write_text(log(0))
    with ScriptedServer([say("None did.")], model="gpt-4.1") as server:
        options = {"lm": model_of(server), "repo_url": project, "uncommitted": True, "provider": "offline"}
        with fleet_rlm.DaytonaWorkbenchChatAgent(**options) as agent:
            agent.execute_command("list_files", {})  # A sandbox that has started is described at more length.
            agent.chat_turn(QUESTION)
    body = server.received[0].body
    assert body["tools"]
    yield "the chat's first prompt, with its tools", f"{len(json.dumps(body, separators=(',', ':'))):,}", "", "7,000"


def search_rows(folder):
    (path := folder / "app.log").write_text(log(0))
    with fleet_rlm.DaytonaInterpreter(provider="offline", context_paths=[path]) as interpreter:
        interpreter.execute("import os; os.chdir(os.path.dirname(CONTEXT_PATHS[0]))")
        interpreter.execute(f"hits = search_files('took', limit={HITS})")
        printed = interpreter.execute("print(hits)").rstrip()
        dicts = interpreter.execute("print([dict(hit) for hit in hits])").rstrip()
    lines = [f"app.log:{number}:{line}" for number, line in enumerate(log(0).splitlines()[:HITS], 1)]
    assert printed == "\n".join(lines)
    yield f"{HITS} search hits, printed", f"{len(printed):,} ({len(dicts):,} as dicts)", "", "as `rg -n` prints them"


ROWS = [rlm_rows, chat_rows, search_rows]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for make in ROWS for row in make(Path(scratch))]
    print_table(["Characters sent", "Ours", "`dspy.RLM`", "Target"], rows)

import threading
from concurrent.futures import CancelledError

import pytest
from support import in_a_sandbox

from fleet_rlm import DaytonaInterpreter
from fleet_rlm.runs.budget import Budget, Meter
from fleet_rlm.runs.nodes import relay
from fleet_rlm.runs.observed import ObservedRLM
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.stream import EVENT_CHARACTERS
from fleet_rlm.runtime.ask import ask, start_ask
from fleet_rlm.testing import ScriptedLM

CLOSERS = {"rlm_executing": "status", "reasoning_step": "status", "tool_call": "tool_result"}


def obedient(prompt):
    """The delegate: a child runs its prompt as code, and a query comes back in capitals."""
    return {"plan": "Obey.", "code": "exec(prompt)"} if "variables_info" in prompt else prompt.upper()


def events_of(*cells):
    events = []
    ask("Why?", lm=ScriptedLM.cells(*cells), sub_lm=ScriptedLM(obedient), on_event=events.append)
    assert_is_a_tree(events)
    return events


def assert_is_a_tree(events):
    """Each node is closed once, after all that is in it, and before the one terminal event."""
    unclosed = {}
    for event in events:
        assert event.parent_id is None or event.parent_id in unclosed, event
        if event.kind in CLOSERS:
            unclosed[event.id] = event
        elif event.payload.get("code") == "ended":
            assert CLOSERS[unclosed.pop(event.parent_id).kind] == event.kind
            assert event.parent_id not in {node.parent_id for node in unclosed.values()}
    assert not unclosed
    assert [event for event in events if event.is_terminal] == events[-1:]


def of(kind, events):
    return [event for event in events if event.kind == kind]


def ancestors(event, events):
    parent = next((other for other in events if other.id == event.parent_id), None)
    return [parent, *ancestors(parent, events)] if parent else []


def ending(node, events):
    return next(e.payload for e in events if e.parent_id == node.id and e.payload.get("code") == "ended")


def test_each_step_shows_its_plan_code_output_and_calls():
    events = events_of("print('a')\nllm_query('b')", "1 / 0", "SUBMIT('done')")
    [rlm], steps = of("rlm_executing", events), of("reasoning_step", events)
    assert (rlm.text, rlm.payload) == ("Why?", {"depth": 0})
    assert (steps[1].text, steps[1].payload, steps[1].parent_id) == ("Step 2.", {"step": 2, "source": "1 / 0"}, rlm.id)
    assert "".join(event.text for event in of("cell_output", events)) == "a\nB\n"
    [call] = of("tool_call", events)
    assert (call.text, call.payload, call.parent_id) == ("llm_query", {"args": {"0": "b"}}, steps[0].id)
    assert ending(call, events)["result"] == "B"
    assert "ZeroDivisionError" in ending(steps[1], events)["error"]
    assert [ending(node, events)["usage"]["calls"] for node in (call, *steps, rlm)] == [1, 2, 1, 1, 4]
    assert ending(rlm, events)["usage"] == events[-1].payload["usage"]
    assert (events[-1].kind, events[-1].text) == ("final", "done")


def test_concurrent_children_and_threads_keep_their_own_branches():
    leaf = (
        "from concurrent.futures import ThreadPoolExecutor as T\n"
        "print(context)\nSUBMIT(str(list(T(3).map(llm_query, [context] * 3))))"
    )
    prompts = [f"SUBMIT(sub_rlm({leaf!r}, {name!r}))  # {name}" for name in "abc"]
    events = events_of(f"SUBMIT(str(sub_rlm_batched({prompts})))")
    calls, outputs = of("tool_call", events), of("cell_output", events)
    assert (len(calls), len(outputs)) == (9, 3)
    for event in *calls, *outputs:
        line = ancestors(event, events)
        assert [node.kind for node in line] == ["reasoning_step", "rlm_executing"] * 3
        assert [node.payload["depth"] for node in line[1::2]] == [2, 1, 0]
        assert line[3].text[-1] == (event.payload["args"]["0"] if event in calls else event.text.strip())
        assert ending(line[3], events)["usage"]["calls"] == 5


def test_a_flood_of_output_is_cut_and_the_next_step_is_shown():
    events = events_of("for n in range(20_000): print(n)", "print('next')\nSUBMIT('done')")
    shown = "".join(event.text for event in of("cell_output", events))
    assert len(shown) < EVENT_CHARACTERS + 100 and shown.endswith("more characters are not shown]\nnext\n")


def test_a_secret_printed_in_pieces_is_in_no_event_or_log(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "open-sesame-please")
    (tmp_path / "notes.txt").write_text("open-sesame-please")
    lm, events = (
        ScriptedLM.cells(
            "import time\ntext = open(files[0]).read()\nfor c in text: print(c, end='', flush=True); time.sleep(0.01)",
            "raise KeyError(text)",
            "SUBMIT(text)",
        ),
        [],
    )
    result = ask("?", tmp_path / "notes.txt", lm=lm, on_event=events.append, runs_folder=tmp_path / "runs")
    assert result.answer == "open-sesame-please"
    assert [event.text for event in of("cell_output", events)] == ["[redacted]"] == [events[-1].text]
    assert "sesame" not in f"{events} {(tmp_path / 'runs' / f'{result.run_id}.jsonl').read_text()}"


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_cancel_stops_the_running_cell_and_closes_every_node(depth):
    code = "import os, time\nprint(os.getpid())\nwhile True: time.sleep(0.01)"
    for _ in range(depth):
        code = f"sub_rlm({code!r})"
    lm, sub_lm = ScriptedLM.cells(code, "SUBMIT('too late')"), ScriptedLM(obedient)
    running = start_ask("?", lm=lm, sub_lm=sub_lm)
    spinning = []

    def cancel_once_it_spins(event):
        if event.kind == "cell_output":
            spinning.extend(in_a_sandbox(event.text))
            running.cancel()

    with pytest.raises(CancelledError):
        running.result(cancel_once_it_spins)
    assert_is_a_tree(events := list(running))
    assert (events[-1].kind, len(lm.requests), len(sub_lm.requests)) == ("cancelled", 1, depth)
    assert spinning and not any(process.is_running() for process in spinning)


def test_a_cancel_does_not_wait_for_the_model_and_starts_no_more_of_a_batch():
    release, together = threading.Event(), threading.Barrier(9, timeout=60)
    sub_lm = ScriptedLM(lambda prompt: str((together.wait(), release.wait(600))))
    with start_ask("?", lm=ScriptedLM.cells("llm_query_batched(['q'] * 40)"), sub_lm=sub_lm) as running:
        together.wait()
    release.set()
    assert_is_a_tree(events := list(running))
    assert (events[-1].kind, events[-1].payload["usage"]["calls"], len(sub_lm.requests)) == ("cancelled", 9, 8)


def test_the_call_of_a_cell_that_timed_out_is_closed_with_its_step():
    release = threading.Event()
    lm = ScriptedLM.cells("llm_query('q')", "SUBMIT('done')")
    run = Run(Meter(Budget()), lm, ScriptedLM(lambda prompt: str(release.wait(600))))

    class Impatient(DaytonaInterpreter):
        def execute(self, code, variables=None):
            self.execute_timeout = 1 if "llm_query('q')" in code else 60
            return super().execute(code, variables)

    with run.current():
        ObservedRLM("q -> a", run, Impatient.factory(on_event=relay))(q="?")
    release.set()
    run.emit("final")
    assert_is_a_tree(events := list(run.events.follow()))
    assert ending(of("tool_call", events)[0], events)["error"] == "Stopped"
    assert "timed out" in ending(of("reasoning_step", events)[0], events)["error"]

import asyncio
import subprocess
import sys
import threading
import time

import dspy
import pydantic
import pytest

from fleet_rlm import ConfigurationError, DaytonaInterpreter, QuotaError, arun_batch, run_batch
from fleet_rlm.testing import Emulator, ScriptedLM


def replying(code):
    return dspy.context(lm=ScriptedLM(lambda prompt: {"plan": "p", "code": code}))


def test_results_and_errors_come_in_order_and_runs_overlap():
    meeting = threading.Barrier(3, timeout=20)

    def invert(n):
        meeting.wait()
        return dspy.settings.scale / n

    with dspy.context(scale=4):
        results = run_batch(invert, [{"n": 2}, dspy.Example(n=0), dspy.Example(n=4, label=1).with_inputs("n")])
    assert results[::2] == [2, 1] and isinstance(results[1], ZeroDivisionError)
    assert run_batch(invert, []) == []
    with pytest.raises(ConfigurationError, match="Input 0 must be a dict"):
        run_batch(invert, ["text"])


@pytest.mark.slow
def test_it_backs_off_at_the_accounts_quota(monkeypatch):
    with Emulator(max_sandboxes=2) as emulator, replying("SUBMIT(2 * n)"):
        for name, value in emulator.environment["daytona"].items():
            monkeypatch.setenv(name, value)
        rlm = dspy.RLM("n -> twice: int", interpreter_factory=DaytonaInterpreter)
        assert [each.twice for each in run_batch(rlm, [{"n": n} for n in range(6)])] == [0, 2, 4, 6, 8, 10]
        assert emulator.created == 6 and not emulator.sandboxes


def test_a_quota_that_never_lifts_is_each_runs_error():
    def refused():
        raise QuotaError("full")

    assert [str(error) for error in run_batch(refused, [{}] * 5, concurrency=2, quota_seconds=0.2)] == ["full"] * 5


def test_the_first_refusal_after_a_long_run_is_still_retried():
    attempts = []

    def slow():
        attempts.append(None)
        if len(attempts) == 1:
            time.sleep(0.3)
            raise QuotaError("full")
        return "done"

    assert run_batch(slow, [{}], quota_seconds=0.2) == ["done"]


def test_an_async_program_is_awaited():
    with replying("SUBMIT(2 * n)"):
        (result,) = run_batch(dspy.RLM("n -> twice: int", interpreter_factory=DaytonaInterpreter).acall, [{"n": 2}])
    assert result.twice == 4


def test_a_result_that_cannot_be_journalled_costs_the_batch_nothing(tmp_path, caplog):
    class Unwritable(pydantic.BaseModel):
        @pydantic.model_serializer
        def refuse(self):
            raise KeyError

    results = run_batch(lambda n: n or Unwritable(), [{"n": 0}, {"n": 1}], journal=tmp_path / "j")
    assert results == [Unwritable(), 1] and "Result 0 is not in the journal" in caplog.text


def test_a_killed_batch_resumes_without_repeating_finished_runs(tmp_path, caplog):
    journal = tmp_path / "batch.jsonl"
    program = (
        "import os, sys, fleet_rlm\n"
        "def run(n, tags): return os.kill(os.getpid(), 9) if n == 3 else (n, 1 / n)\n"
        "inputs = [{'n': n, 'tags': set('abcdef')} for n in (1, 0, 2, 2, 3, 4)]\n"
        "fleet_rlm.run_batch(run, inputs, concurrency=1, journal=sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, journal]).returncode == -9
    journal.write_bytes(journal.read_bytes() + b'{"key":"tor')
    inputs = [{"tags": set("abcdef"), "n": n} for n in (4, 3, 2, 2, 2, 1, 0)]
    expected = ["new", "new", (2, 0.5), (2, 0.5), "new", (1, 1), "new"]
    assert run_batch(lambda n, tags: "new", inputs, journal=journal) == expected
    assert run_batch(lambda n, tags: "again", inputs, journal=journal) == expected
    assert "Line 5" in caplog.text


class Pair(pydantic.BaseModel):
    both: tuple[int, int]


class Pairing(dspy.Signature):
    n: int = dspy.InputField()
    pair: Pair = dspy.OutputField()


def test_a_resumed_prediction_keeps_its_types(tmp_path):
    rlm = dspy.RLM(Pairing, interpreter_factory=DaytonaInterpreter)
    with replying("SUBMIT({'both': [n, n]})"):
        (first,) = run_batch(rlm, [{"n": 7}], journal=tmp_path / "j")
    (again,) = run_batch(rlm, [{"n": 7}], journal=tmp_path / "j")
    assert again.pair == Pair(both=(7, 7)) and again.trajectory == first.trajectory


def test_a_file_that_is_no_journal_is_left_alone(tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"n": 1}\n')
    with pytest.raises(ConfigurationError, match="not a batch journal"):
        run_batch(dict, [{"n": 1}], journal=data)
    assert data.read_text() == '{"n": 1}\n'


def test_cancelling_stops_the_cells_and_starts_no_more_runs(emulator):
    running = threading.Semaphore(0)
    factory = DaytonaInterpreter.factory(on_event=lambda event: event.kind == "cell_output" and running.release())

    async def main():
        batch = asyncio.create_task(arun_batch(dspy.RLM("n -> m", interpreter_factory=factory), inputs, concurrency=2))
        for _ in range(2):
            await asyncio.to_thread(running.acquire)
        batch.cancel()
        with pytest.raises(asyncio.CancelledError):
            await batch

    inputs = [{"n": n} for n in range(9)]
    with replying("print(end='up')\nwhile True: pass"):
        asyncio.run(main())
    while emulator.sandboxes:
        time.sleep(0.01)
    assert emulator.created == 2

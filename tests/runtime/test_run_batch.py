import asyncio
import collections
import dataclasses
import datetime
import enum
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

import dspy
import numpy
import pydantic
import pytest
from support import eventually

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
    unwritable = Box(threading.Lock())
    results = run_batch(lambda n: n or unwritable, [{"n": 0}, {"n": 1}], journal=tmp_path / "j")
    assert results == [unwritable, 1] and "Result 0 is not in the journal" in caplog.text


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


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    item: object


class Level(enum.StrEnum):
    HIGH = "high"


class Doubled(pydantic.BaseModel, extra="allow"):
    n: int = pydantic.Field(alias="N")
    anything: object = None
    _note: str = ""

    @pydantic.field_validator("n")
    @classmethod
    def double(cls, n):
        return 2 * n


Point = collections.namedtuple("Point", "x y")
T = TypeVar("T")


class Page(pydantic.BaseModel, Generic[T]):
    item: T


@pytest.mark.parametrize(
    "value",
    [
        Doubled(N=1, anything=Pair(both=(1, 2)), more=Level.HIGH),
        [{Level.HIGH: (Box(Point(1, {Box(2)})),)}],
        [collections.Counter("aab"), collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])],
        [Path("a"), pydantic.AnyUrl("http://localhost/"), datetime.date(2031, 5, 4), 2**70, numpy.arange(2)],
        [Page[int](item=1), datetime.datetime(2031, 5, 4, tzinfo=ZoneInfo("Europe/Oslo"))],
        [numpy.float64(1.5), bytearray(b"a"), frozenset([1])],
        [dspy.Prediction(inner=dspy.Prediction(level=Level.HIGH)), dspy.Example(a=Box(1)).with_inputs("a")],
        dspy.Prediction.from_completions([{"a": 1}, {"a": 2}]),
        {"$": "tuple", "v": ("enum", "os:system", "text that only looks like a class")},
    ],
)
def test_a_resumed_result_is_what_the_first_run_gave(tmp_path, caplog, value):
    run_batch(lambda: value, [{}], journal=tmp_path / "j")
    (again,) = run_batch(lambda: "paid twice", [{}], journal=tmp_path / "j")
    assert (repr(again), type(again), caplog.text) == (repr(value), type(value), "")


class Guarded(pydantic.BaseModel):
    n: int = 1
    _lock: object = pydantic.PrivateAttr(default_factory=threading.Lock)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (collections.defaultdict(lambda: 0, a=Box(1)), {"a": Box(1)}),
        (collections.defaultdict(None, a=1), {"a": 1}),
        ({"a": Box(1)}.items(), [("a", Box(1))]),
        (memoryview(b"a"), b"a"),
        (Guarded(), {"n": 1}),
    ],
)
def test_a_part_that_cannot_keep_its_class_is_not_paid_for_again(tmp_path, caplog, value, plain):
    run_batch(lambda n: Box(value), [{"n": 0}, {"n": 1}], journal=tmp_path / "j")
    caplog.clear()
    assert run_batch(lambda n: "paid twice", [{"n": 0}, {"n": 1}], journal=tmp_path / "j") == [Box(plain)] * 2
    assert caplog.text.count(f"{type(value).__name__} as plain data") == 1


@dataclasses.dataclass
class Node:
    children: list


def test_a_result_whose_parts_point_back_at_it_is_not_paid_for_again(tmp_path, caplog):
    root = Node([leaf := Node([])])
    leaf.parent = root
    run_batch(lambda: root, [{}], journal=tmp_path / "j")
    assert run_batch(lambda: "paid twice", [{}], journal=tmp_path / "j") == [Node([{"children": []}])]
    assert "Node as plain data" in caplog.text


def note_call(text):
    Path(text).touch()


def test_a_name_in_a_journal_is_never_called_as_a_function(tmp_path):
    run_batch(lambda: 0, [{}], journal=(journal := tmp_path / "j"))
    header, row = journal.read_text().splitlines()
    result = {"$": "tuple", "v": ["json", f"{__name__}:note_call", json.dumps([str(tmp_path / "called")])]}
    journal.write_text(f"{header}\n{json.dumps(json.loads(row) | {'result': json.dumps(result)})}\n")
    (again,) = run_batch(lambda: 0, [{}], journal=journal)
    assert not (tmp_path / "called").exists() and "There is no class" in str(again)


def test_a_class_that_was_made_in_a_function_or_has_changed(tmp_path):
    def resumed_with(*fields):
        row = dataclasses.make_dataclass("Row", fields)
        return run_batch(lambda: row(1), [{}], journal=tmp_path / "j")[0], row

    resumed_with("n")
    result, row = resumed_with("n", ("tags", list, dataclasses.field(default_factory=list)))
    assert result == row(1, [])
    for fields, problem in (["m"], "no longer has the field n"), (["n", "m"], "new field m"):
        result, _ = resumed_with(*fields)
        assert isinstance(result, ConfigurationError) and problem in str(result)
    (tmp_path / "j").write_text((tmp_path / "j").read_text().replace(":Row", ":Gone"))
    assert "There is no class" in str(resumed_with("n")[0])


def test_an_input_is_known_by_its_content_and_classes_not_by_the_order_of_its_keys(tmp_path):
    def run(*values):
        return run_batch(lambda x: paid.append(x), [{"x": x} for x in values], journal=tmp_path / "j")

    paid = []
    run([{"a": 1, "b": {1: 1, "1": 2}}], Box({"a": 1, "b": 2}), Level.HIGH, collections.OrderedDict(a=1, b=2))
    paid.clear()
    run([{"b": {"1": 2, 1: 1}, "a": 1}], Box({"b": 2, "a": 1}))
    assert paid == []
    run("high", {"item": {"a": 1, "b": 2}}, collections.OrderedDict(b=2, a=1))
    assert len(paid) == 3


SHARER = """
import os, sys, time, fleet_rlm
def run(n):
    with open("paid", "a") as file:
        print(n, file=file)
    open(f"busy-{os.getpid()}", "w").close()
    while sum(name.startswith("busy") for name in os.listdir()) < 2:
        time.sleep(0.01)
    return -n
print(fleet_rlm.run_batch(run, [{"n": n} for n in range(40)], concurrency=3, journal="j"))
"""


@pytest.mark.slow
def test_two_processes_on_one_journal_share_the_runs(tmp_path):
    command = [sys.executable, "-c", SHARER]
    both = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    assert [json.loads(each.communicate()[0]) for each in both] == [[-n for n in range(40)]] * 2
    assert sorted(map(int, (tmp_path / "paid").read_text().split())) == list(range(40))
    assert not list((tmp_path / "j.locks").iterdir())


def test_a_run_that_fails_in_one_batch_is_taken_over_by_the_other(tmp_path):
    started, passed_over = threading.Event(), threading.Event()

    def fail(n):
        started.set()
        passed_over.wait(20)
        raise ValueError

    (first := threading.Thread(target=lambda: run_batch(fail, [{"n": 0}], journal=tmp_path / "j"))).start()
    started.wait(20)
    order = []

    def succeed(n):
        order.append(n)
        passed_over.set()
        return n

    assert run_batch(succeed, [{"n": 0}, {"n": 1}], concurrency=1, journal=tmp_path / "j") == [0, 1]
    first.join()
    assert order == [1, 0]


def test_an_old_journal_says_when_it_cannot_give_a_class_back(tmp_path, caplog):
    def doubled(q) -> Doubled:
        raise AssertionError

    old = (Path(__file__).parents[1] / "formats/ask-journal.jsonl").read_text().splitlines()
    (tmp_path / "j").write_text(f"{old[0]}\n{json.dumps(json.loads(old[1]) | {'value': json.dumps({'n': 2})})}")
    for program in doubled, lambda q: 0:
        caplog.clear()
        assert run_batch(program, [{"q": {"b": 1, "a": 2}}], journal=tmp_path / "j") == [{"n": 2}]
        assert "comes back as a dict" in caplog.text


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
    eventually(lambda: not emulator.sandboxes)
    assert emulator.created == 2

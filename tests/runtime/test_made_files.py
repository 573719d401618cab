"""What a run makes comes back, whoever wrote it and however the run ends."""

from concurrent.futures import CancelledError
from datetime import date, datetime

import dspy
import pydantic
import pytest

from fleet_rlm import (
    RLM,
    Budget,
    ConfigurationError,
    DaytonaInterpreter,
    Limits,
    ModelError,
    RLMReActChatAgent,
    SandboxPool,
    ask,
    run_module,
    start_ask,
)
from fleet_rlm.runs import files as run_files
from fleet_rlm.runs.runlog import default_folder
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.testing import ScriptedLM, say, use_tool

WRITE = "open(ARTIFACTS_PATH + '/a.csv', 'w').write('1')"
DONE = "SUBMIT('Done.')"


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "a.log").write_text("start\n")
    return path


def cells(*codes):
    return ScriptedLM([{"reasoning": "", "code": code} if isinstance(code, str) else code for code in codes])


def contents(files):
    return {name: path.read_text() for name, path in files.items()}


def warnings(events):
    return "\n".join(event.text for event in events if event.kind == "warning")


def test_ask_returns_the_files_of_cells_subprocesses_and_children(provider, log):
    lm = cells(
        WRITE,
        "run('mkdir $ARTIFACTS_PATH/sub; printf 2 > $ARTIFACTS_PATH/sub/b; printf 3 >> $ARTIFACTS_PATH/a.csv')",
        "sub_rlm('Write c.')",
        "open(ARTIFACTS_PATH + '/c', 'w').write('4'); SUBMIT('Written.')",
        "SUBMIT(f'See {ARTIFACTS_PATH}/a.csv')",
    )
    result = ask("Why?", log, lm=lm, provider=provider)
    assert contents(result.files) == {"a.csv": "13", "sub/b": "2", "c": "4"}
    assert result.to_dict()["files"]["c"] == str(default_folder() / result.run_id / "c")
    assert result.answer == "See a.csv" and "ARTIFACTS_PATH" in lm.requests[0]


def test_only_a_cell_that_changed_the_folder_costs_a_message(provider, monkeypatch):
    jobs, real = [], Driver.job
    monkeypatch.setattr(Driver, "job", lambda self, name, *a, **k: jobs.append(name) or real(self, name, *a, **k))
    prediction = RLM("q -> a", lm=cells("1", WRITE, "2", DONE), provider=provider)(q="Why?")
    assert contents(prediction.files) == {"a.csv": "1"} and jobs == ["new_artifacts"]
    assert [path.name for path in default_folder().iterdir()] == [prediction.run_id]


def test_each_run_on_a_pool_is_told_where_to_write_and_has_its_own_files(provider):
    lm = cells(f"{WRITE}; {DONE}", DONE)
    with SandboxPool(1, provider=provider) as pool:
        rlm = RLM("q -> a", lm=lm, interpreter_factory=pool)
        assert [contents(rlm(q="Why?").files) for _ in range(2)] == [{"a.csv": "1"}, {}]
    assert all("ARTIFACTS_PATH" in request for request in lm.requests)


def test_a_module_returns_its_files(provider, log):
    lm = cells(WRITE, "1", {"summary": "None."})
    result = run_module("summarize_long_document", paths=[log], lm=lm, provider=provider, budget=Budget(max_calls=3))
    assert contents(result.files) == {"a.csv": "1"}


@pytest.mark.slow
def test_each_figure_comes_back_once(provider):
    lm = cells(
        "import matplotlib.pyplot as plt, shutil\nplt.plot([1]); plt.savefig(ARTIFACTS_PATH + '/saved.svg')",
        "plt.plot([2]); plt.show()",
        "plt.plot([3]); plt.savefig('elsewhere')",
        "plt.plot([4]); plt.savefig('moved.png'); shutil.move('moved.png', ARTIFACTS_PATH)",
        "plt.plot([5]); plt.savefig('saved.svg'); SUBMIT('Done.')",
    )
    files = RLM("q -> a", lm=lm, provider=provider)(q="Why?").files
    assert list(files) == ["saved.svg", "figure-1.png", "elsewhere.png", "moved.png", "figure-2.png"]
    assert files["figure-1.png"].read_bytes().startswith(b"\x89PNG")


def test_each_turn_has_its_own_files(provider):
    replies = [
        use_tool("write_file", path="../artifacts/a", content="1"),
        use_tool("run_command", command="printf 2 > $ARTIFACTS_PATH/b"),
        say("Done."),
        f"{WRITE}; {DONE}",
    ]
    with RLMReActChatAgent(lm=cells(*replies), provider=provider) as agent:
        turns = agent.chat_turn("One."), agent.chat_turn("Two.", mode="rlm_only")
    assert [turn.artifacts for turn in turns] == [["a", "b"], ["a.csv"]]
    assert (default_folder() / turns[0].run_id / "b").read_text() == "2"


@pytest.mark.parametrize("end", ["import os; os._exit(1)", "import time; time.sleep(60)"])
def test_a_cell_that_crashes_or_times_out_keeps_its_files(provider, end):
    rlm = RLM("q -> a", 1, lm=cells(f"{WRITE}; {end}", {"a": "None."}), provider=provider, execute_timeout=1)
    assert contents(rlm(q="Why?").files) == {"a.csv": "1"}


def test_a_cancelled_run_keeps_its_files(provider, log, tmp_path):
    lm = cells(f"{WRITE}; print('written'); import time; time.sleep(60)")
    running = start_ask("Why?", log, lm=lm, provider=provider, out=tmp_path / "out")
    with pytest.raises(CancelledError):
        running.result(lambda event: event.kind == "cell_output" and running.cancel())
    assert (tmp_path / "out" / "a.csv").read_text() == "1"


def test_a_cancelled_turn_keeps_its_files(provider):
    code = f"import signal, time; signal.signal(2, signal.SIG_IGN); {WRITE}; print('written'); time.sleep(60)"
    with RLMReActChatAgent(lm=ScriptedLM([use_tool("run_python", code=code)]), provider=provider) as agent:
        running = agent.start_turn("One.")
        with pytest.raises(CancelledError):
            running.result(lambda event: event.kind == "cell_output" and running.cancel())
    assert "Saved a.csv" in [event.text for event in running]


def test_a_run_that_fails_says_where_its_files_are(provider, log):
    with pytest.raises(ModelError) as failure:
        ask("Why?", log, lm=cells(WRITE, dspy.LMAuthError(message="No.")), provider=provider)
    [path] = default_folder().glob("*/a.csv")
    assert failure.value.__notes__ == [f"The files that the run made are in {path.parent}"]


def test_what_is_left_behind_is_named(provider, monkeypatch):
    monkeypatch.setattr(run_files, "MAX_FILES", 2)
    code = r"""import os; os.chdir(ARTIFACTS_PATH); os.symlink('/etc/hostname', 'link'); os.symlink('/', 'root')
for name in 'a', 'b é', 'c', '\x1b[2J', '..\\up': open(name, 'w').write('1')
open('large', 'w').write('1' * 99)"""
    events = []
    rlm = RLM(
        "q -> a", lm=cells(code, DONE), provider=provider, limits=Limits(artifact_bytes=9), on_event=events.append
    )
    assert list(rlm(q="Why?").files) == ["a", "b é"]
    assert sorted(warnings(events).splitlines()) == [
        r"'\x1b[2J', ..\up could not be saved: its name is not a plain one",
        "c could not be saved: a run keeps at most 2 files and 1 GiB",
        "large could not be saved: it is past Limits.artifact_bytes",
        "link, root could not be saved: it is a link or a special file",
    ]


def test_out_changes_nothing_of_the_users(provider, log, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "a.csv").write_text("mine")
    (out / "link").symlink_to(tmp_path)
    lm, events = cells(WRITE, "run('cd $ARTIFACTS_PATH; mkdir link; touch .env link/b')", DONE), []
    files = ask("Why?", log, lm=lm, provider=provider, out=out, on_event=events.append).files
    assert files["a.csv"] == out / "a-2.csv" and (out / "a.csv").read_text() == "mine"
    assert sorted(path.name for path in out.iterdir()) == ["a-2.csv", "a.csv", "link"] and not (tmp_path / "b").exists()
    assert files[".env"].is_relative_to(default_folder())
    assert all(words in warnings(events) for words in ("the new one is a-2.csv", ".env could not", "link/b could not"))
    with pytest.raises(ConfigurationError, match="is no folder"):
        ask("Why?", log, lm=lm, out=log / "out")


def test_a_follow_up_does_not_copy_the_same_file_twice(log, tmp_path):
    out = tmp_path / "out"
    first = ask("Why?", log, lm=cells(WRITE, DONE), out=out, record=True)
    assert ask("And?", follow=first.run_id, lm=cells(DONE), out=out).files == first.files
    assert list(out.iterdir()) == [out / "a.csv"]


def test_a_corrected_answer_keeps_its_dates(log):
    mended = {"corrected_answer": {"on": "2024-03-01", "why": "a.log:1"}}
    result = ask("When?", log, output="on: date, why: str", lm=cells("SUBMIT(on='2024-03-01', why='a.log:9')", mended))
    assert result.answer == {"on": date(2024, 3, 1), "why": "a.log:1"}


class Count(pydantic.BaseModel):
    count: int


@pytest.mark.parametrize(
    ("output", "arguments", "answer"),
    [
        ("count: int", "count=3", {"count": 3}),
        ("count: int", "answer={'count': 3}", {"count": 3}),
        ("answer: int", "answer=3", {"answer": 3}),
        ("answer: int", "answer={'answer': 3}", {"answer": 3}),
        ("answer: int, output: int", "{'answer': 3, 'output': 4}", {"answer": 3, "output": 4}),
        ("answer: int, output: int", "answer=3, output=4", {"answer": 3, "output": 4}),
        (Count, "count=3", Count(count=3)),
        ("at: datetime", "at='2024-03-01 10:30'", {"at": datetime(2024, 3, 1, 10, 30)}),
        ("days: list[date]", "days=[__import__('datetime').date(2024, 3, 1)]", {"days": [date(2024, 3, 1)]}),
    ],
)
def test_a_typed_answer_is_submitted_whole_or_by_its_fields(log, output, arguments, answer):
    result = ask("How many?", log, output=output, lm=cells("SUBMIT(other=1)", f"SUBMIT({arguments})"))
    assert result.answer == answer and result.trajectory[0]["output"].startswith("[Error] Missing")
    assert pydantic.TypeAdapter(pydantic.JsonValue).validate_python(result.to_dict()["answer"]) and result.text


def test_a_run_in_the_same_sandbox_takes_no_file_from_one_that_is_going(provider):
    def other() -> None:
        RLM("q -> a", lm=cells(DONE), session=owner.session)(q="Why?")

    with DaytonaInterpreter(provider=provider) as owner:
        rlm = RLM("q -> a", tools=[other], lm=cells(f"{WRITE}; other(); {DONE}", DONE), session=owner.session)
        assert [contents(rlm(q="Why?").files) for _ in range(2)] == [{"a.csv": "1"}, {}]

import json
import multiprocessing

import pytest

from fleet_rlm import ConfigurationError, Skills
from fleet_rlm.runtime.skills.report import report

LABELS = ["REPLAY SPEEDUP", "SILENT NON-HELP", "THRASH", "composition:", "STRATEGIC PLAYBOOK", "HELPS", "NOT HELPING"]


def task(path="llm", task_sig="a", **fields):
    return {"scope": "s", "task_sig": task_sig, "path": path, "status": "completed"} | fields


def events(*kinds):
    return [{"kind": kind, "scope": "s", "task_sig": "a"} for kind in kinds]


@pytest.fixture
def reported(tmp_path):
    def run(tasks=(), skill_events=()):
        for name, rows in ("tasks", tasks), ("skill_events", skill_events):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return "\n".join(report(Skills(tmp_path).store))

    return run


@pytest.mark.parametrize(
    ("tasks", "skill_events", "labels", "detail"),
    [
        ([], [], [], ""),
        ([task()], events("learn"), [], ""),
        ([task(total_ms=9000), task("replay", total_ms=300)], [], ["REPLAY SPEEDUP"], "30.0x faster"),
        ([task(total_ms=100), task("replay", total_ms=300)], [], [], "not quicker"),
        ([task(total_ms=9000), task("replay", total_ms=1, status="failed")], [], [], ""),
        ([task(total_ms=9000), task("replay", "b", total_ms=300)], [], [], ""),
        ([task(total_ms="slow"), task("replay")], [], [], ""),
        ([task(), task("llm_fallback"), task()], [], ["SILENT NON-HELP"], "3 runs"),
        ([], events("learn", "quarantine", "edit"), ["THRASH"], "in 2 runs"),
        ([], events("learn", "edit", "promote"), [], ""),
        ([], events("compose", "compose", "invalidate"), ["composition:"], "2 runs built on proven skills; 1 dep"),
        (
            [task(turns=6), task(task_sig="b", turns=2, playbook_seeded=True)],
            [],
            ["STRATEGIC PLAYBOOK", "HELPS"],
            "1 run",
        ),
        (
            [task(turns=2), task(task_sig="b", turns=2, playbook_seeded=True)],
            [],
            ["STRATEGIC PLAYBOOK", "NOT HELPING"],
            "",
        ),
        ([task("replay", turns=0), task(task_sig="b", turns=2, playbook_seeded=True)], [], [], ""),
    ],
)
def test_only_the_labels_that_apply_are_printed(reported, tasks, skill_events, labels, detail):
    text = reported(tasks, skill_events)
    assert [label for label in LABELS if label in text] == labels
    assert detail in text


def test_a_newer_format_is_refused(reported):
    with pytest.raises(ConfigurationError, match="version 2"):
        reported([task(version=2)])


def test_the_command_reports_a_torn_line_and_reads_the_rest(reported, tmp_path, cli):
    reported([task(), task()])
    with open(tmp_path / "tasks.jsonl", "a") as file:
        file.write('{"scope": "s", "task_s')
    done = cli("skills", "report", "--dir", tmp_path)
    assert ("2 runs" in done.stdout, "Line 3" in done.stderr, done.returncode) == (True, True, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_several_processes_append_at_once(tmp_path):
    store = Skills(tmp_path).store

    def write():
        for _ in range(50):
            store.append("tasks.jsonl", "s", "a", path="llm", padding="x" * 10_000)

    writers = [multiprocessing.get_context("fork").Process(target=write) for _ in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert "200 runs" in report(store)[0]

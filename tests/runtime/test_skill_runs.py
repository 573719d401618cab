"""Runs in the style of a model, on three days of data: learn, promote, and then the day that counts.

The cells run in this process, for speed. test_skills.py has the life cycle in a sandbox.
"""

import contextlib
import io
import json
import random
import traceback
from types import SimpleNamespace

import dspy
import pytest

from fleet_rlm import Skills
from fleet_rlm.driver.helpers import HELPERS
from fleet_rlm.driver.survey import survey
from fleet_rlm.runtime.ask import Ask
from fleet_rlm.runtime.skills import solver
from fleet_rlm.runtime.skills.replay import ReplayFailed
from fleet_rlm.runtime.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # Models leave files open.

TRACE = 'Traceback (most recent call last):\n  File "app.py", line 7, in get\n    pay()\nKeyError: 4\n'
LINES = {
    "app": "2031-05-0{day} 10:{at} {level} [{host}] {text} took={ms}ms\n",
    "syslog": "May  {day} 10:{at} {host} sshd[{ms}]: {login} password for {user} from 10.0.0.{ip} port 22\n",
    "nginx": '10.0.0.{ip} - - [0{day}/May/2031:10:{at} +0000] "GET /{user} HTTP/1.1" {status} {ms} "-" "curl/8.1"\n',
    "json": '{{"ts": "2031-05-0{day}T10:{at}Z", "level": "{level}", "user": "{user}", "status": {status}}}\n',
    "csv": "2031-05-0{day},{user},{ms}.50,{level}\n",
}


def log(kind, day, size=None):
    chance, lines = random.Random(day), ["date,customer,amount,state\n"] * (kind == "csv")
    for number in range(size or 400 + 50 * day):
        bad = chance.random() < 0.03 + 0.02 * day
        fields = {
            "at": f"{number // 60 % 60:02}:{number % 60:02}",
            "level": "ERROR" if bad else chance.choice(["INFO", "INFO", "WARN"]),
            "text": chance.choice(["upstream timeout", "disk full", "not found" if day < 3 else "gone"])
            if bad
            else "served",
            "login": "Failed" if bad else "Accepted",
            "status": chance.choice([500, 503]) if bad else 200,
            "host": chance.choice(["web", "db"]),
            "user": chance.choice(["ann", "bob", "cy"]),
        }
        lines.append(LINES[kind].format(day=day, ms=chance.randrange(900), ip=chance.randrange(9), **fields))
    return "".join(lines)


def days(kind, last=lambda text: text, every=lambda text: text):
    return [every(log(kind, 1)), every(log(kind, 2)), last(every(log(kind, 3)))]


def swap(old, new):
    return lambda text: text.replace(old, new)


def execute(cells, files):
    answers, steps = [], []
    names = HELPERS | {"files": files, "SUBMIT": lambda answer: answers.append(answer)}
    for code in cells:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                exec(code, names)
                steps.append({"code": code, "output": output.getvalue()})
            except Exception:
                steps.append({"code": code, "output": f"[Error] {traceback.format_exc()}"})
    return dspy.Prediction(answer=answers[0] if answers else None, trajectory=steps, stopped_by=None)


@pytest.fixture
def replays(tmp_path, monkeypatch):
    """Whether the last day was answered by a replay, and the events. A day is a text, or files by their names."""

    def replay(cells, *_, **__):
        def run(**inputs):
            if (prediction := execute([cell.code for cell in cells], files)).answer is None:
                raise ReplayFailed("it submitted no answer")
            return prediction

        return run

    def run(question, inputs, cells):
        said = []
        for number, day in enumerate(inputs):
            (folder := tmp_path / f"in{number}").mkdir()
            for name, text in (day if isinstance(day, dict) else {"app.log": day}).items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(text.encode())
            monkeypatch.chdir(folder)
            files[:] = sorted(path.name for path in folder.iterdir())
            this = SimpleNamespace(id="", replayed_skills=[], meter=SimpleNamespace(refusal=None))
            this.call, this.emit = lambda call: call(), lambda kind, text, **_: said.append(text)
            session = SimpleNamespace(driver=SimpleNamespace(job=lambda _, **given: survey(**given)))
            monkeypatch.setattr(Task, "explore", lambda *_: execute(cells, files))
            task = Task(this, session, None, Ask, {"question": question}, files)
            answer = solver.solve(task, Skills(tmp_path / "s", "s")).answer
            assert number or answer is not None, execute(cells, files).trajectory
        return bool(this.replayed_skills), json.dumps(said)

    files = []
    monkeypatch.setattr("fleet_rlm.runtime.skills.replay.ReplayRLM", replay)
    return run


ERRORS = "How many errors are there?"
PEEK = "import re, json, csv\nfrom collections import Counter\ntext = read_file(files[0])\nlines = text.splitlines()\n"
PEEK += "print(len(lines), 'lines')\nfor line in lines[:5]:\n    print(line)"
COUNT = "n = sum(' ERROR ' in line for line in lines)\nprint(n)"
SAY = "SUBMIT(f'Found {n} errors in total.')"
PLAIN = [PEEK, COUNT, SAY]
STATUS = [PEEK, "n = sum(line.split()[8].startswith('5') for line in lines)\nprint(n)", SAY]
RECORDS = [PEEK, "rows = [json.loads(line) for line in lines]\nn = sum(r['status'] == 500 for r in rows)", SAY]
TABLE = [PEEK, "rows = list(csv.DictReader(open(files[0])))\nprint(rows[0])"]
GROWING = [log("app", 1, size) for size in (300, 400, 1500)]
FOLDER = [{f"logs/05-0{day}.log": log("app", day) for day in range(1, last)} for last in (3, 4, 5)]
REPO = [
    {f"repo/m{n}.py": f'"""Part {n}."""\n\nimport os\n\n\ndef f{n}():\n    pass  # TODO\n' for n in range(size)}
    | {"repo/README.md": "# Parts\n\nSee the code.\n" + "More, with a TODO.\n" * size}
    for size in (3, 5, 12)
]
SOUND = {
    "app log": (ERRORS, days("app"), PLAIN),
    "CRLF and BOM": (ERRORS, days("app", every=lambda text: "\ufeff" + text.replace("\n", "\r\n")), PLAIN),
    "appended to": (ERRORS, GROWING, PLAIN),
    "stack traces": (ERRORS, days("app", every=swap("disk full", "disk full\n" + TRACE + " ")), PLAIN),
    "ends in a stack trace": (ERRORS, days("app", lambda text: text + TRACE * 3), PLAIN),
    "levels first": (ERRORS, days("app"), [PEEK, "print(Counter(l.split()[2] for l in lines))", COUNT, SAY]),
    "a look at an offset": (
        ERRORS,
        days("app"),
        [PEEK, "print(text.find('ERROR'), 2000)", "part = text[2000:2300]\nprint(part)", COUNT, SAY],
    ),
    "a share": (
        "What share of the lines are warnings?",
        [log("app", day, 330) for day in (1, 2, 3)],
        [PEEK, "n = text.count('WARN')\nprint(n)", "SUBMIT(f'{100 * n / len(lines):.1f}% ({n} of {len(lines)})')"],
    ),
    "computed citations": (
        ERRORS,
        days("app"),
        [
            "hits = search_files('ERROR', files[0])\nprint(len(hits), hits[:2])",
            "SUBMIT(f\"{len(hits)} errors, the first at {hits[0]['path']}:{hits[0]['line']}\")",
        ],
    ),
    "yes or no": (
        "Are there over 40 errors?",
        [log("app", day, size) for day, size in ((1, 300), (2, 900), (3, 900))],
        [PEEK, COUNT, "SUBMIT(f\"{'Yes' if n > 40 else 'No'}, there are {n} errors.\")"],
    ),
    "syslog": (
        "Which address has the most failed logins?",
        days("syslog"),
        [
            PEEK,
            r"c = Counter(re.findall(r'Failed password for \w+ from (\d{1,3}(?:\.\d{1,3}){3})', text))" "\nprint(c)",
            "ip, n = c.most_common(1)[0]\nSUBMIT(f'{ip} has the most failed logins ({n}).')",
        ],
    ),
    "nginx": (ERRORS, days("nginx"), STATUS),
    "JSON lines": (ERRORS, days("json"), RECORDS),
    "CSV": (
        "What is the revenue?",
        days("csv"),
        [*TABLE, "total = sum(float(r['amount']) for r in rows)\nprint(total)", "SUBMIT(f'Revenue: {total:,.2f}')"],
    ),
    "in chunks": (
        ERRORS,
        GROWING,
        [PEEK, "n = sum(str(lines[i : i + 64]).count('ERROR') for i in range(0, len(lines), 64))", SAY],
    ),
    "a slip, mended": (ERRORS, days("app"), [PEEK, "n = lines.cuont('ERROR')", COUNT, SAY]),
    "daily logs": (
        "How many errors does the latest log have?",
        FOLDER,
        ["logs = find_files('*.log', files[0])\nprint(logs)", "n = read_file(logs[-1]).count('ERROR')", SAY],
    ),
    "a repo": (
        "How many TODOs are there?",
        REPO,
        [
            "print(list_files(files[0]))",
            "hits = search_files('TODO', files[0])\nprint(hits[:3])",
            "SUBMIT(f\"{len(hits)} TODOs across {len({h['path'] for h in hits})} files\")",
        ],
    ),
}
TWO_LOGS = [{"logs/app.log": log("app", day)} for day in (1, 2, 3)]
TWO_LOGS[2]["logs/worker.log"] = log("app", 4)
CLEAN = log("app", 1).replace("ERROR", "INFO")
STALE = {
    "a verdict": (ERRORS, days("app"), [PEEK, COUNT, "SUBMIT(f'{n} errors, which is harmless.')"]),
    "a typed yes": ("Are there over 9 errors?", days("app"), [PEEK, COUNT, "SUBMIT(f'Yes, {n} errors.')"]),
    "in the question's words": ("Is it healthy?", days("app"), [PEEK, COUNT, "SUBMIT(f'It is healthy: {n}')"]),
    "one of two": ("Errors: up or down?", days("app"), [PEEK, COUNT, "SUBMIT(f'Errors are up, at {n}')"]),
    "a typed zero": ("Count errors and panics", days("app"), [PEEK, COUNT, "SUBMIT(f'{n} errors and 0 panics')"]),
    "a word like the question's": (
        "How many times is there an error?",
        days("app"),
        [PEEK, COUNT, "SUBMIT(f'{n} errors (timeouts)')"],
    ),
    "only the start": (ERRORS, GROWING, [PEEK, "n = sum('ERROR' in line for line in lines[:1000])", SAY]),
    "only one read": (ERRORS, GROWING, ["n = open(files[0]).read(50000).count('ERROR')", SAY]),
    "a search at its limit": (
        ERRORS,
        [*GROWING[:2], log("app", 1, 15_000)],
        ["n = len(search_files('ERROR', files[0], limit=500))", SAY],
    ),
    "a syslog date": (
        "How many logins failed on the last day?",
        [log("syslog", 1, 300), log("syslog", 1, 400), log("syslog", 1, 400) + log("syslog", 2)],
        [PEEK, "SUBMIT(str(sum(l.startswith('May  1') and 'Failed' in l for l in lines)))"],
    ),
    "an hour": (
        "How many errors in the last hour?",
        GROWING,
        [PEEK, "n = sum('ERROR' in l and l.split()[1] >= '10:00' for l in lines)", SAY],
    ),
    "a second input": (ERRORS, [*days("app")[:2], {"a.log": log("app", 3), "b.log": log("app", 4)}], PLAIN),
    "a second file": (ERRORS, TWO_LOGS, ["n = read_file('logs/app.log').count('ERROR')", SAY]),
    "a level renamed": (ERRORS, days("app", swap("ERROR", "SEVERE")), PLAIN),
    "renamed, any case": (
        ERRORS,
        days("app", swap("ERROR", "SEVERE")),
        [PEEK, "n = text.lower().count('error')", SAY],
    ),
    "renamed, learnt on a clean day": (ERRORS, [CLEAN, *days("app", swap("ERROR", "SEVERE"))[1:]], PLAIN),
    "lower case from noon": (ERRORS, days("app", lambda text: text + text.lower()), PLAIN),
    "another format in the middle": (ERRORS, days("app", lambda text: text + log("json", 3) + text), PLAIN),
    "a number became a string": (
        ERRORS,
        days("json", lambda text: text.replace('"status": ', '"status": "').replace("}", '"}')),
        RECORDS,
    ),
    "a field was inserted": (ERRORS, days("nginx", swap('] "GET', '] 443 "GET')), STATUS),
    "CRLF": (
        ERRORS,
        days("csv", swap("\n", "\r\n")),
        ["n = open(files[0], 'rb').read().count(b'ERROR\\n')", SAY],
    ),
    "BOM": (ERRORS, days("csv", lambda text: "\ufeff" + text), [*TABLE, "n = sum('date' in r for r in rows)", SAY]),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_is_replayed(replays, name):
    replayed, said = replays(*SOUND[name])
    assert replayed, said


@pytest.mark.parametrize("name", STALE)
def test_a_replay_that_could_be_wrong_is_left_to_the_model(replays, name):
    replayed, said = replays(*STALE[name])
    assert not replayed, said

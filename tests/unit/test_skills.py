import itertools
import json

import pytest

from fleet_rlm import Budget, Skills, ask, stored
from fleet_rlm.runtime.skills.layout import Layout, Survey
from fleet_rlm.runtime.skills.report import report
from fleet_rlm.runtime.skills.vetting import objection
from fleet_rlm.runtime.skills.words import agree
from fleet_rlm.testing import ScriptedLM, say, use_tool

QUESTION = "How many errors are there?"
LOOK = "text = read_file(files[0])\nprint(text[:90])"
COUNT = "SUBMIT(f\"There are {text.count('ERROR')} errors.\")"


def log_text(errors, line="2031-05-04 10:00:{second:02} {level} host=web took={second}ms"):
    levels = ["INFO"] * 5 + ["ERROR"] * errors
    return "".join(line.format(second=second, level=level) + "\n" for second, level in enumerate(levels))


class Desk:
    """Asks about a new log each time, with skills on."""

    def __init__(self, folder):
        self.folder, self.skills = folder, Skills(folder / "skills", "logs")
        self.days = itertools.count()

    def log(self, content):
        path = self.folder / f"day{next(self.days)}.log"
        path.write_text(content if isinstance(content, str) else log_text(content))
        return path

    def ask(self, content, *cells, question=QUESTION, **options):
        self.lm = ScriptedLM.cells(*cells)
        return ask(question, self.log(content), lm=self.lm, **{"skills": self.skills} | options)

    def prove(self, *cells, **options):
        for errors in (2, 3):
            self.ask(errors, *cells or (LOOK, COUNT), **options)
        return self.skills.trusted()[-1]

    @property
    def events(self):
        return [row["kind"] for row in self.skills.store.rows("skill_events.jsonl")]

    @property
    def paths(self):
        return [row["path"] for row in self.skills.store.rows("tasks.jsonl")]

    @property
    def report(self):
        return "\n".join(report(self.skills.store))


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_learn_promote_and_replay_on_new_data(desk):
    skill = desk.prove()
    result = desk.ask(7)
    assert (result.answer, result.replayed_skills, result.usage.calls) == ("There are 7 errors.", [skill.id], 0)
    assert (desk.events, desk.paths) == (["learn", "promote"], ["llm", "llm", "replay"])
    assert "SILENT" not in desk.report
    assert "THRASH" not in desk.report
    assert "over 1 replay" in desk.report


@pytest.mark.slow
def test_it_is_off_by_default_and_kept_by_folder_scope_and_type(desk, tmp_path):
    desk.prove()
    for other in (None, Skills(tmp_path / "skills", "other"), Skills(tmp_path / "another user", "logs")):
        assert desk.ask(7, "SUBMIT('the model')", skills=other).answer == "the model"
    assert desk.ask(7, "SUBMIT('the model')", instructions="Leave out the host web.").answer == "the model"
    assert desk.ask(7, "SUBMIT({'count': 1})", output="count: int").replayed_skills == []


def test_the_same_input_or_the_same_answer_proves_nothing(desk):
    for content in (2, 2, log_text(2) + "2031-05-04 10:01:00 INFO host=web took=1ms\n"):
        assert desk.ask(content, LOOK, COUNT).replayed_skills == []
    assert desk.events == ["learn"]
    assert "SILENT NON-HELP" in desk.report


def test_a_typed_answer_is_not_learnt_and_the_report_says_why(desk):
    for errors in (2, 3):
        desk.ask(errors, LOOK, f"found = {errors}", "SUBMIT(f'{found} errors')")
    assert desk.events == []
    assert "2 runs, and none by replay; the last was not learnt, as its answer was typed in" in desk.report


def test_a_run_that_changes_its_input_is_not_learnt(desk):
    desk.ask(2, LOOK + "\nopen(files[0], 'a').write('seen')", COUNT)
    assert desk.events == []


def test_thrash(desk):
    for errors, word in (2, "INFO"), (3, "ERROR"), (4, "took"):
        desk.ask(errors, f"SUBMIT(str(read_file(files[0]).count({word!r})))")
    assert desk.events == ["learn", "quarantine", "edit", "quarantine", "edit"]
    assert "THRASH" in desk.report
    assert "learnt or edited in 3 runs" in desk.report


@pytest.mark.slow
def test_a_changed_format_falls_back_then_demotes_and_is_learnt_again(desk):
    desk.prove()
    lower = "SUBMIT(f\"There are {read_file(files[0]).count('error')} errors.\")"
    for errors in (4, 5, 6):
        result = desk.ask(log_text(errors).lower(), lower)
        assert (result.answer, result.replayed_skills) == (f"There are {errors} errors.", [])
    assert desk.ask(log_text(9).lower()).answer == "There are 9 errors."
    assert desk.events[2:] == ["failure", "demote", "edit", "promote"]
    assert desk.paths[2:] == ["llm_fallback", "llm_fallback", "llm", "replay"]


def test_a_cell_that_fails_on_new_data_falls_back(desk):
    desk.prove(LOOK, "assert text.count('ERROR') < 9\n" + COUNT)
    assert desk.ask(20, "SUBMIT('the model')").answer == "the model"
    assert desk.paths[-1] == "llm_fallback"


def test_a_replay_keeps_to_the_budget(desk):
    cells = LOOK, "SUBMIT(str(len(set(llm_query_batched([l for l in text.splitlines() if 'ERROR' in l])))))"
    sub_lm = ScriptedLM(str.lower)
    desk.prove(*cells, sub_lm=sub_lm)
    assert desk.ask(6, sub_lm=sub_lm).answer == "6"
    sub_lm.requests.clear()
    result = desk.ask(30, "SUBMIT('the model')", sub_lm=sub_lm, budget=Budget(max_calls=4))
    assert (result.replayed_skills, sub_lm.requests) == ([], [])


def test_testing_a_skill_takes_no_budget_from_the_answer(desk):
    cell = "SUBMIT(str(len(llm_query_batched([l for l in text.splitlines() if 'ERROR' in l]))))"
    desk.ask(2, LOOK, cell, sub_lm=ScriptedLM(str.lower))
    result = desk.ask(4, "SUBMIT('4')", sub_lm=ScriptedLM(str.lower), budget=Budget(max_calls=4))
    assert (result.answer, result.stopped_by, desk.events) == ("4", None, ["learn"])


@pytest.mark.parametrize("damage", ["a file", "a folder", "a newer format"])
def test_a_damaged_folder_loses_no_answer(desk, damage):
    folder = desk.skills.store.folder
    if damage == "a file":
        folder.write_text("")
    elif damage == "a folder":
        (folder / "skill_events.jsonl").mkdir(parents=True)
    else:
        desk.skills.store.append("skill_events.jsonl", "logs", "a", version=2)
    assert (desk.ask(2, LOOK, COUNT).answer, desk.skills.trusted()) == ("There are 2 errors.", [])


def test_code_too_deep_to_read_loses_no_answer(desk):
    assert desk.ask(2, LOOK, "n = len(text)" + " + 1" * 600, "SUBMIT(str(n > 0))").answer == "True"


@pytest.mark.slow
def test_a_quiet_day_does_not_quarantine_a_skill_for_good(desk):
    for errors in (2, 0, 3, 4):
        desk.ask(errors, LOOK, COUNT)
    assert (desk.events[1], desk.ask(5).answer) == ("quarantine", "There are 5 errors.")


@pytest.mark.slow
def test_a_part_that_does_not_fit_fails_the_whole_even_if_its_error_is_caught(desk):
    cell = f"try:\n    found = use_skill({desk.prove().id!r})\nexcept Exception:\n    found = ''\nSUBMIT(found)"
    desk.prove(cell, question="Tell me.")
    assert (
        desk.ask(log_text(4).replace("ERROR", "FATAL"), "SUBMIT('the model')", question="Tell me.").answer
        == "the model"
    )


@pytest.mark.slow
def test_composition_and_invalidation(desk):
    base = desk.prove()
    cell = f"SUBMIT(use_skill({base.id!r}).upper())"
    built = desk.prove(cell, question="Shout the count.")
    assert QUESTION in desk.lm.requests[0]
    assert desk.ask(8, question="Shout the count.").answer == "THERE ARE 8 ERRORS."
    assert [skill.id for skill in desk.skills.store.deprecate(base)] == [built.id]
    assert desk.ask(8, "SUBMIT('the model')").answer == "the model"
    own = desk.ask(9, "SUBMIT('THERE ARE 9 ERRORS.')", question="Shout the count.")
    assert own.replayed_skills == []
    assert desk.events[2:] == ["learn", "compose", "promote", "deprecate", "invalidate", "promote"]
    assert "composition: 1 run built on proven skills; 1 dependent sent back to probation" in desk.report


@pytest.mark.parametrize(
    ("cells", "verdict"), [(["SUBMIT('quick')"], ": HELPS"), ([LOOK] * 2 + [COUNT], "NOT HELPING")]
)
def test_a_playbook_seeds_later_prompts_and_is_judged_by_turns(desk, cells, verdict):
    desk.ask(2, LOOK, "SUBMIT('It is 2, typed in.')")
    assert "text[:90]" not in desk.lm.requests[0]
    desk.ask(3, *cells, question="Anything else?")
    assert "text[:90]" in desk.lm.requests[0]
    assert "typed in" not in desk.lm.requests[0]
    assert verdict in desk.report


def test_the_agent_replays_through_rlm_query_under_its_approvals(desk, make_agent):
    skill = desk.prove()
    replies = use_tool("rlm_query", prompt=QUESTION), say("Done.")
    agent = make_agent(*replies, skills=desk.skills, context_paths=[desk.log(6)])
    result = agent.chat_turn("Errors?")
    assert QUESTION in agent.lm.requests[0]
    assert ("There are 6 errors." in result.trajectory[0]["output"], result.replayed_skills) == (True, [skill.id])
    strict = make_agent(*replies, skills=desk.skills, context_paths=[desk.log(6)], policy=lambda name, args: False)
    assert strict.chat_turn("Errors?").replayed_skills == []


def test_what_ask_learnt_serves_rlm_query_and_a_first_turn_but_no_later_one(desk, make_agent):
    desk.prove()
    agent = make_agent(lm=ScriptedLM.cells("SUBMIT('the model')"), skills=desk.skills, context_paths=[desk.log(6)])
    assert "There are 6 errors." in agent.execute_command("rlm_query", {"prompt": QUESTION})["answer"]
    assert agent.chat_turn(QUESTION, mode="rlm_only").reply == "There are 6 errors."
    assert agent.chat_turn(QUESTION, mode="rlm_only").reply == "the model"


def test_the_commands(desk, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path))
    monkeypatch.setenv("DSPY_LM_MODEL", "openai/never-called")
    monkeypatch.setenv("DSPY_LM_API_BASE", "http://127.0.0.1:9/v1")
    skill = desk.prove()
    done = cli("ask", QUESTION, desk.log(7), "--scope", "logs")
    assert (done.stdout.strip(), f"replaying the skill {skill.id}" in done.stderr) == ("There are 7 errors.", True)
    assert COUNT in cli("skills", "show", skill.id[:4]).stdout
    assert cli("skills", "deprecate", skill.id).returncode == 0
    assert [row["status"] for row in json.loads(cli("skills", "list", "--json").stdout)] == ["deprecated"]


def test_a_verdict_on_replaced_cells_and_a_torn_line_change_nothing(desk):
    desk.ask(2, LOOK, COUNT)
    [skill], path = desk.skills.store.skills(), desk.skills.store.folder / "skill_events.jsonl"
    stored.append_row(path, {"kind": "promote", "scope": "logs", "task_sig": skill.task_sig, "revision": "another"})
    path.write_text(path.read_text() + '{"kind": "promote", "sco')
    assert desk.skills.store.skills() == [skill]


def survey(text, found=()):
    lines = text.splitlines()
    return Survey(digest="", names=["app-0504.log"], samples=[(lines, lines[-20:])], found=list(found))


SAMPLE = log_text(3) + "2031-05-04 10:01:00 WARN host=db-7 took=500ms timeout code 503 seen\n"
READ = "text = read_file(files[0])\n"
SUMMARY = READ + "print(Counter(re.findall('host=(.*) ', text)).most_common())", "[('cache', 41), ('web', 12)]"


def vet(steps, answer):
    steps = [step if isinstance(step, tuple) else (step, "") for step in steps]
    return objection(QUESTION, [{"code": code, "output": output} for code, output in steps], answer, survey(SAMPLE))


@pytest.mark.parametrize(
    ("steps", "answer"),
    [
        pytest.param([READ + "SUBMIT('yes')"], "yes", id="a literal"),
        pytest.param([READ + "a = 'ye'", "b = [a + 's']", "SUBMIT(b[0])"], "yes", id="hidden in variables"),
        pytest.param([READ + "n = len(text)", "n = 1", "SUBMIT(n)"], 1, id="overwritten"),
        pytest.param([READ + "def f(): return 'yes'", "SUBMIT(f())"], "yes", id="hidden in a function"),
        pytest.param(["SUBMIT(f'fine: {files[0]}')"], "fine: app.log", id="only the name is used"),
        pytest.param([READ + "n = 1\nSUBMIT(f'{n} in {len(text)}')"], "1 in 420", id="a one beside a computed part"),
        pytest.param([READ + "SUBMIT(f'three in {len(text)}')"], "three in 420", id="spelled out"),
        pytest.param([READ + "r = {'n': len(text), 'ok': True}", "SUBMIT(r)"], {"n": 420, "ok": True}, id="one field"),
        pytest.param([READ + "SUBMIT(f'{len(text)}, mostly timeouts')"], "420, mostly timeouts", id="a conclusion"),
        pytest.param([READ + "SUBMIT(f'{len(text)}, see {files[0]}:6')"], "420, see a.log:6", id="a citation"),
        pytest.param(["open('n', 'w').write('42')", "SUBMIT(open('n').read())"], "42", id="through a file"),
        pytest.param([(READ + "print(text.find('ERROR'))", "231"), "SUBMIT(text[231:].split()[1])"], "x", id="offset"),
        pytest.param([(READ + "print(text.find('ERROR'))", "231"), "at = 220", "SUBMIT(text[at:])"], "x", id="near it"),
        pytest.param([(READ + "print(index(text))", "7"), "SUBMIT(text.splitlines()[7])"], "x", id="a line number"),
        pytest.param([(READ + "print(n(text))", "7"), "SUBMIT(run(f'sed -n 7p {files[0]}'))"], "x", id="in a command"),
        pytest.param([SUMMARY, "SUBMIT(text.count('cache'))"], 41, id="the top of a table, picked by eye"),
        pytest.param([READ + "SUBMIT(text.count('2031-05-04'))"], 9, id="today's date"),
        pytest.param(["SUBMIT(len(read_file('logs/app-0504.log')))"], 420, id="today's file"),
        pytest.param([READ + "SUBMIT(len(text) + len(load_from_volume('a')))"], 421, id="not the input alone"),
    ],
)
def test_what_is_not_learnt(steps, answer):
    assert vet(steps, answer)


@pytest.mark.parametrize(
    ("steps", "answer"),
    [
        pytest.param([(LOOK, SAMPLE), "SUBMIT(text.count('WARN') + text.count('503'))"], 2, id="words of raw lines"),
        pytest.param(
            [SUMMARY, "SUBMIT(Counter(re.findall('host=(.*) ', text)).most_common(1)[0][0])"], "cache", id="top"
        ),
        pytest.param(["n = 0\nfor line in open(files[0]):\n  if 'ERROR' in line: n += 1", "SUBMIT(n)"], 1, id="a loop"),
        pytest.param(["if search_files('ERROR', files[0]): SUBMIT('yes')\nelse: SUBMIT('no')"], "yes", id="a branch"),
        pytest.param(
            [(READ + "print('size', len(text))", "size 420"), "SUBMIT({'size': len(text)})"], {"size": 420}, id="label"
        ),
        pytest.param(
            ["hits = []\nwith open(files[0]) as f:\n  for l in f: hits.append(l)", "SUBMIT(len(hits))"], 9, id="with"
        ),
    ],
)
def test_what_is_learnt(steps, answer):
    assert vet(steps, answer) is None


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (log_text(2), log_text(30).replace("05-04", "06-01"), False),
        ("May  4 10:00:00 up\nMay  4 10:00:01 down", "Jun 11 10:00:00 up", False),
        (log_text(2), log_text(2).replace("ms", "s"), True),
        (log_text(2), log_text(2, "{level} 2031-05-04 10:00:{second:02} host=web took=1ms"), True),
        (log_text(2), log_text(2, '{{"level": "{level}", "host": "web", "took": "1ms"}}'), True),
        (log_text(2), log_text(40) + log_text(20, "{level}|web|{second}"), True),
        ("price,count\n1,2\n3,4", "price,count\n5,6", False),
        ("price,count\n1,2\n3,4", "count,price\n5,6", True),
    ],
    ids=["next day", "next month", "unit", "order", "JSON", "half way", "same table", "columns swapped"],
)
def test_a_change_of_format_is_noticed(old, new, changed):
    assert bool(Layout.of(survey(old)).change_in(survey(new))) == changed


@pytest.mark.parametrize(
    ("heads", "header"),
    [
        ([["day,p95", "1,20"], ["day,p95", "2,30"]], "day,p95"),
        ([["1,20", "2,30"]], None),
        ([["ann,paid", "bob,due"], ["eve,due", "joe,paid"]], None),
        ([["day,p95"]], None),
    ],
    ids=["shared", "numbers", "differs", "one line"],
)
def test_a_first_record_is_not_taken_for_a_header(heads, header):
    files = Survey(digest="", names=[], samples=[[head] for head in heads], found=[])
    assert Layout.of(files).header == header


@pytest.mark.parametrize(
    ("replayed", "own", "agreed"),
    [
        ("There are 1234 errors.", "I count 1,234 of them (app.log:9).", True),
        ("There are 12 errors.", "There are 12 errors, or 13.", False),
        ("web 5, db 3", "web 3, db 5", False),
        ("There are -5", "There are 5", False),
        ("There are errors.", "There are no errors.", False),
        ({"n": 1, "top": ["a"]}, {"top": ["a"], "n": 1}, True),
        ({"n": 1}, {"n": 2}, False),
    ],
)
def test_when_two_answers_agree(replayed, own, agreed):
    assert agree(replayed, own, ["There", "are", "errors"]) == agreed

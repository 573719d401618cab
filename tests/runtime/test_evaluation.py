import asyncio
import csv
import hashlib
import json
import re
import sqlite3
import tracemalloc
from contextlib import closing

import dspy
import pytest

from fleet_rlm import AskModule, Budget, ConfigurationError, evaluate, generate_tasks
from fleet_rlm.runtime.evaluation.dataset import read_dataset
from fleet_rlm.runtime.evaluation.plain import context_window
from fleet_rlm.testing import ScriptedLM, ScriptedServer

COUNT = {"plan": "Count.", "code": "SUBMIT(f\"{open(files[0]).read().count('ERROR')} ({files[0]}:1)\")"}
CLEAN = 'question,paths,answer\n"Errors, in\ncafé?",logs/a.log,2\nAnd?,logs/a.log|logs,none\n'
ROW = '{"question": "Errors?", "paths": "logs/a.log", "answer": 2}\n'


@pytest.fixture
def write(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.log").write_text("ERROR one\nok\nERROR two\n")

    def write(content, name="set.csv"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        'sep=;\n Question ;PATHS;Answer ;Notes;;\n;;\n"Errors, in\ncafé?";logs\\a.log; 2 ;x\n\n'
        'And?;"logs/a.log\nlogs";none',
        'My questions\n\nanswer\tfile\tquestion\n2\tlogs/a.log\t"Errors, in\ncafé?"\nnone\tlogs/a.log | logs\tAnd?\n',
        '\ufeff{"Question": "Errors, in\\ncafé?", "paths": ["logs/a.log"], "answer": "2"}\r\n\r\n'
        '{"question": "And?", "paths": ["logs/a.log", "logs"], "answer": "none", "output": null}',
    ],
)
def test_a_dataset_reads_the_same_however_it_was_saved(write, tmp_path, saved):
    clean = read_dataset(write(CLEAN))
    assert [(each.question, each.answer) for each in clean.questions] == [("Errors, in\ncafé?", "2"), ("And?", "none")]
    assert clean.questions[1].paths == [str(tmp_path / "logs/a.log"), str(tmp_path / "logs")]
    assert read_dataset(write(saved)) == clean


def test_a_cell_may_be_of_any_length(write):
    limit, long = csv.field_size_limit(), "why " * 50_000 + "?"
    assert read_dataset(write(f'{long}\nquestion,paths,answer\n"{long}",logs,2\n')).questions[0].question == long
    with pytest.raises(ConfigurationError, match="row 2: its quotes do not pair up"):
        read_dataset(write(f'question,paths,answer\n"{long},logs,2\n'))
    assert csv.field_size_limit() == limit


def test_ask_module_can_be_awaited(write, tmp_path):
    program = AskModule(lm=ScriptedLM([COUNT]), provider="offline")
    with dspy.context(trace=[]):
        assert asyncio.run(program.acall(question="Errors?", paths=tmp_path / "logs/a.log")).answer == "2 (a.log:1)"
        assert [predictor for predictor, *_ in dspy.settings.trace] == [program.planner]


def test_what_a_stopped_run_last_printed_is_no_answer_and_cites_nothing(write):
    lm = ScriptedLM(lambda _: {"plan": "Look.", "code": "print('2 a.log:1')"})
    (outcome,) = evaluate(write(ROW), lm=lm, budget=Budget(max_calls=2), provider="offline").outcomes
    assert (outcome.status, outcome.answer, outcome.score, outcome.citations) == ("stopped", None, 0, 0)


@pytest.mark.parametrize(("encoding", "row"), [("utf-16", 1), ("utf-16-le", 1), ("latin-1", 2)])
def test_another_encoding_is_refused_until_it_is_named(write, encoding, row):
    with pytest.raises(ConfigurationError, match=f"row {row}: it is not UTF-8"):
        read_dataset(write(CLEAN.encode(encoding)))
    assert read_dataset(write(CLEAN.encode(encoding)), encoding) == read_dataset(write(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "row 1: a header must name"),
        ("question,paths,answer\n", "has no questions"),
        ("question,paths,answer,Answer\n", "row 1: answer is given twice"),
        (CLEAN + "Why?,logs\n", "row 4: it has no answer"),
        (CLEAN + "Why?,gone.log,1\n", r"row 4: .*gone\.log does not exist"),
        (CLEAN + "Why?,logs,1,234\n", "row 4: it has more cells"),
        ("question,paths,answer,,\nWhy?,logs,1,234,\n", "row 2: it has more cells"),
        (CLEAN + '"Why?,logs,1\nAnd?,logs,2\n', "row 4: its quotes"),
        (CLEAN + "Why?,logs,1.23457E+11\n", "row 4: the answer .* is ambiguous"),
        ("question;paths;answer\nWhy?;logs;3,5\n", "row 2: the answer '3,5' is ambiguous"),
        ("question;paths;answer\nWhy?;logs;3,50 €\n", "row 2: the answer '3,50' is ambiguous"),
        ("question;paths;answer\nWhy?;logs;1.234\n", "row 2: the answer '1.234' is ambiguous"),
        ("id,question,paths,answer\na,Why?,logs,1\na,How?,logs,1\n", "row 3: its id 'a' is also that of row 2"),
        ("question,paths,answer,output\nWhy?,logs,1,n: integer\n", "row 2: Bad output"),
        (ROW + ROW[:20] + "\n" + ROW, "line 2: it is not one JSON object"),
        (ROW + ROW.strip() + ROW, "line 2: it is not one JSON object"),
        (ROW + ROW.replace("}", ",}"), "line 2: it is not one JSON object"),
        (ROW + "[1]\n", "line 2: it is not one JSON object"),
        (ROW + ROW.replace('"logs/a.log"', "[3]"), "line 2: paths must be"),
        (ROW + ROW.replace("2}", "NaN}"), "line 2: it has no answer"),
    ],
)
def test_a_bad_row_is_named_before_any_model_call(write, content, message):
    with pytest.raises(ConfigurationError, match=message):
        evaluate(write(content), lm=(lm := ScriptedLM([])))
    assert lm.requests == []


def test_a_workbook_or_a_json_array_is_told_what_to_become(write):
    with pytest.raises(ConfigurationError, match="Save the sheet as CSV"):
        read_dataset(write(b"PK\x03\x04\xff", "set.XLSX"))
    with pytest.raises(ConfigurationError, match="each question on a line of its own"):
        read_dataset(write(json.dumps([json.loads(ROW)], indent=2), "set.json"))


def test_a_last_line_torn_anywhere_loses_only_itself(write):
    last = ROW.replace("Errors", "Café").encode()
    for length in range(1, len(last) - 1):
        dataset = read_dataset(write(ROW.encode() + last[:length], "set.jsonl"))
        assert len(dataset.questions) == 1
        assert dataset.skipped == ["set.jsonl, line 2: this last line is torn, and was left out."]


def test_a_failure_counts_with_what_it_spent_and_only_it_is_run_again(write, tmp_path):
    def flaky(prompt):
        if "Flaky" not in prompt:
            return COUNT
        return dspy.LMAuthError("no") if "marker" in prompt else {"plan": "p", "code": "print('marker')"}

    rows, journal = (
        "question,paths,answer\nRight?,logs/a.log,2\nWrong?,logs/a.log,1\nFlaky?,logs/a.log,2\n",
        tmp_path / "j",
    )
    first = evaluate(write(rows), lm=ScriptedLM(flaky), journal=journal)
    assert [(each.status, each.score) for each in first.outcomes] == [("answered", 1), ("answered", 0), ("failed", 0)]
    assert first.outcomes[2].usage.total_tokens > 0 < first.outcomes[2].seconds
    total = first.totals["rlm"]
    assert (total["score"], total["failed"], total["usage"]["calls"], total["usage"]["cost"]) == (1 / 3, 1, 4, None)

    second = evaluate(write(rows.replace(",1", ",2")), lm=(lm := ScriptedLM(lambda _: COUNT)), journal=journal)
    assert (len(lm.requests), second.totals["rlm"]["score"]) == (1, 1)
    assert second.outcomes[0] == first.outcomes[0]

    one = write(ROW.replace("Errors", "Right"))
    evaluate(one, lm=lm, journal=journal, max_iters=3)
    write("ERROR\n", "logs/a.log")
    assert evaluate(one, lm=lm, journal=journal).outcomes[0].answer == "1 (a.log:1)"
    assert len(lm.requests) == 3


def test_the_cache_makes_nothing_cheaper(write, monkeypatch):
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, True, None))
    with ScriptedServer(lambda prompt: COUNT if "variables_info" in prompt else {"answer": "2"}) as server:
        lm = dspy.LM("openai/x", model_type="chat", api_base=server.url, api_key="key", cache=True)
        report = evaluate(write(ROW * 2), lm=lm, compare=True, context_tokens=1000, concurrency=1)
    assert len(server.requests) == 4
    assert all(each.score == 1 and each.usage.total_tokens for each in report.outcomes)


@pytest.mark.parametrize(
    ("reply", "window", "calls", "problem"),
    [
        ({"answer": "2"}, 5, 0, "It was not sent"),
        (dspy.ContextWindowExceededError(message="long"), 1000, 1, "refused the text"),
        ({"answer": "2"}, 20, 1, "a full window"),
    ],
)
def test_a_text_too_long_for_the_prompt_is_reported(write, reply, window, calls, problem):
    lm = ScriptedLM(lambda prompt: COUNT if "variables_info" in prompt else reply)
    rlm, plain = evaluate(write(ROW), lm=lm, compare=True, context_tokens=window).outcomes
    assert (rlm.score, plain.score, plain.status, plain.usage.calls) == (1, 0, "too_long", calls)
    assert problem in plain.problem


def test_a_service_that_cuts_the_prompt_is_found_out(write, monkeypatch):
    write("word " * 500, "logs/a.log")
    monkeypatch.setattr("fleet_rlm.testing.scripted._tokens", lambda text: text.split()[:300])
    lm = ScriptedLM(lambda prompt: COUNT if "variables_info" in prompt else {"answer": "2"})
    assert evaluate(write(ROW), lm=lm, compare=True, context_tokens=9000).outcomes[1].status == "too_long"


def test_a_window_is_never_guessed():
    assert context_window(dspy.LM("openai/gpt-4o-mini")) == 128_000
    with pytest.raises(ConfigurationError, match="--context-tokens"):
        context_window(ScriptedLM([]))


def recompute(kind, question, text):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("create table t (a, b, c, d, e, f, g, h)")
        rows = [(line.split() + [None] * 8)[:8] for line in text.splitlines()]
        db.executemany("insert into t values (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        if kind == "pairs":
            assert db.execute("select count(*) from t group by b having count(distinct a) != 2").fetchall() == []
        query, pattern = {
            "needle": ("select g + 0 from t where e = ?", r"vault (\w+)"),
            "count": (
                "select count(*) from t where d = ? and f = ? and h + 0 > ? + 0",
                r"region (\w+), state (\w+).* (\d+)",
            ),
            "pairs": ("select count(*) from t x join t y using (b) where x.a = 'invoice' and y.d + 0 < x.d + 0", ""),
        }[kind]
        ((answer,),) = db.execute(query, re.search(pattern, question).groups())
        return answer


@pytest.mark.parametrize("seed", range(3))
def test_generated_answers_are_what_sql_finds(tmp_path, seed):
    questions = read_dataset(generate_tasks(tmp_path, [1000, 100_000], seed)).questions
    assert len(questions) == 6
    for each in questions:
        (kind, size), text = each.id.split("-"), (tmp_path / each.paths[0]).read_text()
        assert 0 <= int(size) - len(text) < 100
        assert recompute(kind, each.question, text) == each.answer


def test_a_seed_fixes_every_byte(tmp_path):
    def digest(seed):
        files = sorted(generate_tasks(tmp_path, [100_000], seed).parent.iterdir())
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]

    assert digest(0) == "b7c8292006221f4a" != digest(1)


def test_tasks_are_written_in_bounded_memory(tmp_path):
    tracemalloc.start()
    try:
        generate_tasks(tmp_path, [300_000])
        assert tracemalloc.get_traced_memory()[1] < 150_000
    finally:
        tracemalloc.stop()


def test_the_command_shows_each_question_and_the_total(cli, write, monkeypatch):
    def reply(prompt):
        return RuntimeError("down") if "Fails" in prompt else {"plan": "p", "code": "SUBMIT('\\x1b[2J[b]3')"}

    with ScriptedServer(reply) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        done = cli("eval", write(ROW + ROW.replace("Errors", "Fails") + ROW[:9], "set.jsonl"))
    _, wrong, failed, total = done.stdout.splitlines()
    assert done.returncode == 1 and "line 3: this last line is torn" in done.stderr
    assert wrong.endswith("expected 2; got \\x1b[2J[b]3") and "failed: The model failed" in failed
    assert "unknown" in total and total.endswith("2 asked, 1 failed")


def test_one_command_compares_on_generated_tasks(cli, monkeypatch):
    code = "SUBMIT(next((x.split()[-1] for x in open(files[0]) if question.split()[6][:-1] in x), 'none'))"
    with ScriptedServer(lambda _: {"plan": "p", "code": code}) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        done = cli("eval", "--generate", "100KB", "--compare", "--context-tokens", 8000, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["outcomes"][0]["id"], report["outcomes"][0]["score"]) == (0, "needle-100000", 1)
    assert (report["totals"]["plain"]["too_long"], len(server.requests)) == (3, 3)
    assert [cli("eval", *words).returncode for words in ([], ["--generate", "big"])] == [2, 2]

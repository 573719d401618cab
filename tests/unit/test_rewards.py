import json
import runpy
from pathlib import Path

import dspy
import pytest

from fleet_rlm import AskModule, Citation, CitationReward, ConfigurationError, CostReward, MatchReward, Usage
from fleet_rlm.testing import ScriptedLM

EXAMPLE = str(Path(__file__).parents[2] / "examples/optimise_ask.py")
GOOD, BAD = Citation("my notes", 17, 17, verified=True), Citation("gone.py", 1, 1, problem="There is no such file")


def score(answer, expected, question="How many had status 500?", **options):
    prediction = dspy.Prediction(answer=answer, citations=[GOOD])
    return MatchReward(**options)(dspy.Example(question=question, answer=expected), prediction)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("17", 17),
        ("There were **17** (app.log:3, 9 and 12-14).", "17"),
        ("17 had status 500, on lines 3 to 9. So: 17.0", 17),
        ("4, see my notes:17", 4),
        ("u12 and job-3 took 1,234.50ms in v1.2.3", 1234.5),
        ("\u22125", -5),
        ("0", 0),
        (".5", 0.5),
        ("1e3", 1000),
        ("1.5 million", 1_500_000),
        ("Disk  FULL. (see `logs/app.log:2`)", "disk full"),
        ("app.py:12", "app.py:12"),
        ("True", True),
        ({"count": 17}, "17"),
        ({"count": 17, "worst": ["a", "b"], "why": "a.log:1"}, '{"count": 17, "worst": ["A", "b"]}'),
        ("[1, 2]", [1, 2]),
    ],
)
def test_a_right_answer_matches(answer, expected):
    assert score(answer, expected) == 1.0


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("15, 16, 17 or 18", 17),
        ("16,17,18", 17),
        ("16-17", 17),
        ("4 (app.log:17)", 17),
        ("See app.log:17", 17),
        ("See app.log:3, 17.", 17),
        ("See app.log:17:4", 4),
        ("See app.log#L17", 17),
        ("See my notes:17", 17),
        ("It is on line 17", 17),
        ("117", 17),
        ("17.5", 17),
        ("-17", 17),
        ("17k", 17),
        ("17 million", 17),
        ("u17", 17),
        ("17f3", 17),
        ("500 or 4", 500),
        ("Of those with status 500, 4", 500),
        ("9007199254740993", 9007199254740992),
        ("7", "007"),
        ("1", True),
        ("disk full or out of memory", "disk full"),
        ("C", "C++"),
        ("app.py:13", "app.py:12"),
        ("", "?"),
        (None, "None"),
        ("There is no answer yet. The last step printed:\n17", 17),
        ({"a": 17, "b": 4}, 17),
        ({"all": [16, 17]}, 17),
        ([1, 2, 3], [1, 2]),
    ],
)
def test_a_wrong_or_hedged_answer_does_not(answer, expected):
    assert score(answer, expected) == 0.0


def test_a_line_is_the_answer_where_one_is_asked_for():
    assert [score("Line 17 (app.log:4)", line, "On which line is it?") for line in (17, 4)] == [1, 0]


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("$1200", "$1,200", "$120"),
        ("12%", "It is 12%", "It is 1.2%"),
        ("$5.00", "$5", "-$5"),
        ("-$5.50", "It lost -$5.5", "$5.50"),
        ("7 €", "7 euros", "8 €"),
        ("$HOME", "$home", "HOME"),
    ],
)
def test_amounts_as_a_spreadsheet_shows_them_are_numbers(expected, right, wrong):
    assert (score(right, expected), score(wrong, expected)) == (1, 0)


def test_tolerance_is_a_share_of_the_expected_number():
    assert [score(answer, 200, tolerance=0.01) for answer in ("198", "202", "202.1", "199 201")] == [1, 1, 0, 0]


def test_citations_score_their_verified_share():
    scores = [CitationReward()({}, dspy.Prediction(citations=each)) for each in ([], [BAD], [GOOD, BAD], [GOOD])]
    assert scores == [0, 0, 0.5, 1]
    told = CitationReward()({}, dspy.Prediction(citations=[GOOD, BAD]), None, "planner", [])
    assert (told.score, told.feedback) == (0.5, "gone.py:1: There is no such file.")


def test_cost_falls_to_zero_and_an_unknown_cost_is_not_free():
    runs = [dspy.Prediction(usage=Usage(1, 20, 5, cost)) for cost in (0, 0.5, 9, None)]
    assert [CostReward(max_cost=2)({}, run) for run in [*runs, dspy.Prediction()]] == [1, 0.75, 0, 0, 0]
    assert CostReward(max_tokens=100)({}, runs[-1]) == 0.75


@pytest.mark.parametrize(
    "misuse",
    [
        CostReward,
        lambda: CostReward(max_cost=1, max_tokens=1),
        lambda: CostReward(max_cost=0),
        lambda: MatchReward(tolerance=float("nan")),
        lambda: MatchReward()({"question": "?"}, dspy.Prediction(answer="1")),
    ],
)
def test_misuse_is_an_error_and_not_a_score(misuse):
    with pytest.raises(ConfigurationError):
        misuse()


@pytest.mark.parametrize("reward", [MatchReward(expected=2), CitationReward(), CostReward(max_tokens=10**6)])
def test_each_reward_works_in_refine_evaluate_and_gepa(reward, tmp_path):
    (log := tmp_path / "a.log").write_text("one\n")
    lm = ScriptedLM(lambda _: {"plan": "p", "code": "SUBMIT('2 (a.log:1)')"})
    examples = [dspy.Example(question="How many?", paths=str(log)).with_inputs("question", "paths")]
    program = AskModule(lm=lm)
    assert dspy.Refine(program, 2, reward, 0.9)(**examples[0]).answer == "2 (a.log:1)"
    assert len(lm.requests) == 1
    assert 90 < dspy.Evaluate(devset=examples, metric=reward)(program).score <= 100
    gepa = dspy.GEPA(reward, max_metric_calls=1, reflection_lm=lm, track_stats=True)
    assert 0.9 < gepa.compile(program, trainset=examples).detailed_results.val_aggregate_scores[0] <= 1


def test_demos_and_saved_instructions_reach_the_model(tmp_path):
    lm = ScriptedLM(lambda _: {"plan": "p", "code": "SUBMIT(str(6 * 7))"})
    examples = [dspy.Example(question="Six sevens?", answer=42).with_inputs("question")]
    with dspy.context(lm=lm):
        optimiser = dspy.BootstrapFewShot(MatchReward(), max_labeled_demos=0)
        optimiser.compile(AskModule(instructions="Be brief."), trainset=examples).save(tmp_path / "saved.json")
        (loaded := AskModule()).load(tmp_path / "saved.json")
        loaded(question="Another?")
    assert all(text in lm.requests[-1] for text in ("Be brief.", "Six sevens?", "SUBMIT(str(6 * 7))"))
    with pytest.raises(TypeError, match="max_iter"):
        AskModule(max_iter=3)


@pytest.mark.slow
def test_the_example_improves_through_refines_advice_and_gepas_instructions(capsys):
    names = runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert "Attempt failed" not in printed.err
    assert (report["citations"], report["before"], report["after"]) == (1, 0, 100)
    assert report["instructions"] == names["NEW_INSTRUCTIONS"]
    assert 0 < report["thrift"] < 1

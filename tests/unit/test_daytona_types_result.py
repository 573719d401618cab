import copy
import datetime
import json
import pickle

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError, FinalOutput

from fleet_rlm import CellResult, DaytonaInterpreter, ExecutionTimeout, Submission


def test_fields_read_as_attributes_and_a_missing_one_lists_the_others():
    result = Submission({"answer": 1, "output": 2})
    assert result == FinalOutput({"answer": 1, "output": 2})
    assert (result.answer, result.output["output"]) == (1, 2)
    assert "answer" in dir(result)
    with pytest.raises(AttributeError, match=r"'anser'.*answer, output"):
        _ = result.anser


def test_a_submission_survives_copying_whatever_its_fields_are_called():
    result = Submission({"when": datetime.date(2026, 1, 2), "__deepcopy__": 1, "big": ("x" * 1000, b"\xff")})
    assert (
        copy.deepcopy(result) == pickle.loads(pickle.dumps(result)) == Submission.from_json(result.to_json()) == result
    )


def test_run_cell_returns_one_record_that_goes_to_json_and_back():
    with DaytonaInterpreter() as interp:
        result = interp.run_cell("import sys\nprint('a'); print('b', file=sys.stderr)\n{1: (2, b'3')}")
        failed = interp.run_cell("1 / 0")
        submitted = interp.run_cell("SUBMIT(n=1)")
    assert (result.stdout, result.stderr, result.value, result.error) == ("a\n", "b\n", {1: (2, b"3")}, None)
    assert result.seconds > 0
    assert failed.error_kind == "exception" and failed.error.endswith("ZeroDivisionError: division by zero")
    assert submitted.submitted == {"n": 1}
    for record in (result, failed, submitted):
        assert CellResult.from_json(json.dumps(json.loads(record.to_json()))) == record


def test_format_version_1_opens_and_an_unknown_one_is_refused():
    stored = '{"version":1,"value":{"n":{"$":"tuple","v":[1,{"$":"leaf","v":0}]}},"leaves":[["/w=="]]}'
    assert Submission.from_json(stored).n == (1, b"\xff")
    with pytest.raises(ValueError, match="version 99"):
        Submission.from_json(stored.replace('"version":1', '"version":99'))


def test_an_error_is_raised_as_its_kind_with_the_output():
    with pytest.raises(ExecutionTimeout, match=r"^so far\nlate$") as caught:
        CellResult(stdout="so far", error="late", error_kind="timeout").raise_for_error()
    assert isinstance(caught.value, CodeExecutionError)

"""`ask` is a real RLM: state lasts, code calls models and children, and only what is printed reaches a prompt."""

import re
import threading

import dspy
import pytest
from support import step

from fleet_rlm import Budget, ModelError, ask
from fleet_rlm.testing import ScriptedLM


@pytest.fixture
def numbers(tmp_path):
    (path := tmp_path / "numbers.txt").write_text("".join(f"n{number}\n" for number in range(1, 3001)))
    return path


def test_variables_last_and_an_error_can_be_mended(numbers):
    lm = ScriptedLM.cells("lines = read_file(CONTEXT_PATHS[0]).split()", "lines[9999]", "SUBMIT(lines[1999])")
    assert ask("Which?", numbers, lm=lm).answer == "n2000"
    assert "IndexError" in lm.requests[2] and not any("n2000" in prompt for prompt in lm.requests)


def test_an_answer_can_be_longer_than_any_reply(numbers):
    result = ask("Copy it.", numbers, lm=ScriptedLM.cells("SUBMIT(read_file(files[0]))"))
    assert result.answer == numbers.read_text() and result.usage.output_tokens < 50


def test_code_maps_the_sub_model_over_every_chunk(numbers):
    code = "SUBMIT(sum(map(int, llm_query_batched(chunk_by_size(read_file(files[0]), 2000)))))"
    sub_lm, events = ScriptedLM(lambda prompt: str(prompt.count("n"))), []
    result = ask("How many?", numbers, lm=ScriptedLM.cells(code), sub_lm=sub_lm, on_event=events.append)
    assert result.answer == "3000" and result.usage.calls == 1 + len(sub_lm.requests) > 5
    assert [event.text for event in events if event.kind == "tool_call"] == ["llm_query_batched"]
    assert events[-1].kind == "final" and events[-1].payload["run_id"] == result.run_id


def test_children_run_at_once_and_read_the_same_files(numbers):
    together = threading.Barrier(2, timeout=30)

    def child(_):
        together.wait()
        return step("[hit] = search_files(prompt, context)\nSUBMIT(f\"{hit['path']}:{hit['line']}\")")

    lm = ScriptedLM.cells("SUBMIT(' '.join(sub_rlm_batched(['n7$', 'n2999$'], files[0])))")
    result = ask("Where?", numbers, lm=lm, sub_lm=ScriptedLM(child))
    assert [each.text for each in result.citations] == ["n7", "n2999"] and result.usage.calls == 3


@pytest.mark.parametrize(
    ("limit", "options"), [("max_calls", {"budget": Budget(max_calls=3)}), ("max_iters", {"max_iters": 2})]
)
def test_a_limit_gives_the_best_answer_so_far_with_its_citations_checked(numbers, limit, options):
    def reply(prompt):
        if "extract the final outputs" in prompt:
            return {"answer": re.search(r"numbers\.txt:\d+", prompt)[0]}
        return step("print(f'{files[0]}:{6 * 7}')")

    result = ask("Where?", numbers, lm=ScriptedLM(reply), **options)
    assert (result.stopped_by, result.usage.calls, result.citations[0].text) == (limit, 3, "n42")


@pytest.mark.parametrize(
    ("reply", "cause"), [("I like turtles", "turtles"), (dspy.LMRateLimitError("No."), "rate limit")]
)
def test_a_model_that_gives_no_usable_reply_ends_with_the_cause(numbers, reply, cause):
    with pytest.raises(ModelError, match=cause):
        ask("Where?", numbers, lm=ScriptedLM(lambda _: reply))

import threading
from pathlib import Path

import dspy
import pytest
from dspy.primitives.code_interpreter import CodeExecutionError
from support import eventually, in_a_sandbox

from fleet_rlm import DaytonaInterpreter, Limits
from fleet_rlm.errors import ExecutionInterrupted, ExecutionTimeout
from fleet_rlm.testing import ScriptedLM

OBEY = {"plan": "The prompt is code.", "code": "exec(prompt)"}
SPIN = "import os, time\nopen(f'{os.getpid()}.pid', 'w').close()\nwhile True: time.sleep(0.01)"


@pytest.fixture
def lm():
    return ScriptedLM(lambda prompt: OBEY)


@pytest.fixture
def parent(lm):
    with DaytonaInterpreter(sub_lm=lm) as interpreter:
        yield interpreter


def value(interpreter, code, **variables):
    result = interpreter.run_cell(code, variables)
    result.raise_for_error()
    return result.value


def leftovers(interpreter):
    """The files of contexts, and the pipes of other workers."""
    root = Path(interpreter.session.workspace_path).parent
    return [*root.glob("delegated/*"), *list(root.glob("run/*.in"))[1:]]


def test_a_child_is_a_whole_rlm_that_shares_files_but_no_variables(interp):
    lm = ScriptedLM.cells(
        "seen = 'mine' in globals(), open('shared.txt').read()\nopen('reply.txt', 'w').write(prompt)",
        "SUBMIT(answer=str([*seen, sum(context['rows'])]))",
    )
    interp.execute("import os\nos.mkdir('in')\nos.chdir('in')\nmine = open('shared.txt', 'w').write('hello')")
    with dspy.context(lm=lm):
        assert value(interp, "sub_rlm('Add up', {'rows': (1, 2)})") == "[False, 'hello', 3]"
    assert value(interp, "open('reply.txt').read(), 'seen' in globals()") == ("Add up", False)


def test_children_run_at_the_same_time_and_answer_in_order():
    together = threading.Barrier(4, timeout=60)
    with DaytonaInterpreter(sub_lm=ScriptedLM(lambda prompt: together.wait() * 0 or OBEY)) as parent:
        assert value(parent, "sub_rlm_batched('SUBMIT(context * 2)', contexts=list('abcd'))") == [
            "aa",
            "bb",
            "cc",
            "dd",
        ]
        eventually(lambda: not leftovers(parent))


def test_a_context_is_written_once_and_stays_in_the_sandbox(lm):
    child = "import glob; SUBMIT(f'{len(context)} in {len(glob.glob(\"../delegated/*/*\"))}')"
    events = []
    with DaytonaInterpreter(sub_lm=lm, limits=Limits(value_bytes=100_000), on_event=events.append) as parent:
        parent.execute("big = 'a' * 10**6 + 'NEEDLE' + 'z' * 10**6")
        assert value(parent, "sub_rlm_batched([child] * 3, big)", child=child) == ["2000006 in 1"] * 3
        with pytest.raises(CodeExecutionError, match="value_bytes"):
            parent.execute("llm_query(big)")
    assert all("2,000,006" in prompt and "NEEDLE" not in prompt for prompt in lm.requests)
    assert max(len(str(event.payload)) for event in events if event.kind.startswith("tool")) < 2000


def test_depth_is_limited_to_two(parent):
    deeper = "try: SUBMIT(sub_rlm(prompt, context + 1))\nexcept RuntimeError as e: SUBMIT(f'{context}: {e}')"
    answer = value(parent, "sub_rlm(deeper, 1)", deeper=deeper)
    assert answer.startswith("2: ") and "depth limit is 2" in answer


def test_a_batch_over_the_limit_starts_no_child(lm):
    with DaytonaInterpreter(sub_lm=lm, max_llm_calls=3) as parent:
        with pytest.raises(CodeExecutionError, match="needs 4 child RLMs, and 3 of 3 are left"):
            parent.execute("sub_rlm_batched('SUBMIT(1)', contexts=range(4))")
        assert not lm.requests and not leftovers(parent)


def test_partial_coverage_says_how_much():
    failing = ScriptedLM(lambda prompt: "???" if "unreadable" in prompt else OBEY)
    with DaytonaInterpreter(sub_lm=failing) as parent:
        child = "SUBMIT(context.upper())"
        result = parent.run_cell("sub_rlm_batched(child, contexts=['a', 'unreadable', 'c'])", {"child": child})
        assert "Only 2 of 3 children answered" in result.error and "not in the form" in result.error
        assert result.error.endswith("0: A\n2: C")
        assert value(parent, "get_buffer('sub_rlm')") == ["A", None, "C"]
        with pytest.raises(CodeExecutionError, match="gave no answer"):
            parent.execute("sub_rlm('unreadable')")


def test_a_child_that_ran_out_of_steps_says_so():
    lm = ScriptedLM(lambda prompt: {"answer": "maybe"} if "repl_history" in prompt else OBEY)
    with DaytonaInterpreter(sub_lm=lm) as parent:
        assert value(parent, "sub_rlm('pass')") == "[Unfinished: the child ran out of steps.] maybe"


def test_bad_arguments_are_the_cells_errors(parent, lm):
    for call, message in {
        "sub_rlm('')": "not empty",
        "sub_rlm(3)": "must be a string",
        "sub_rlm('x', open)": "TransferError",
        "sub_rlm_batched('x')": "must be a list",
        "sub_rlm_batched('x', contexts={'a': 1})": "must be a list",
        "sub_rlm_batched(['x'], contexts=[1, 2])": "1 prompts for 2 contexts",
    }.items():
        assert message in parent.run_cell(call).error
    assert value(parent, "sub_rlm_batched(prompt for prompt in [])") == []
    assert not lm.requests
    eventually(lambda: not leftovers(parent))


def test_it_works_under_a_plain_rlm():
    lm = ScriptedLM([{"plan": "p", "code": "SUBMIT(sub_rlm('SUBMIT(context + llm_query(\"q\"))', text))"}, OBEY, "!"])
    with dspy.context(lm=lm, track_usage=True):
        prediction = dspy.RLM("text -> answer", interpreter_factory=DaytonaInterpreter)(text="hi")
    assert prediction.answer == "hi!"
    assert prediction.get_lm_usage()["scripted"]["prompt_tokens"] >= sum(len(text.split()) for text in lm.requests)


@pytest.mark.parametrize("stop", [ExecutionTimeout, ExecutionInterrupted])
@pytest.mark.slow
def test_a_stopped_cell_stops_its_children_and_theirs(lm, stop):
    with DaytonaInterpreter(sub_lm=lm, execute_timeout=4 if stop is ExecutionTimeout else 600) as parent:
        workspace = Path(parent.session.workspace_path)
        if stop is ExecutionInterrupted:
            spinning = lambda: len(list(workspace.glob("*.pid"))) == 2  # noqa: E731
            threading.Thread(target=lambda: (eventually(spinning), parent.interrupt())).start()
        with pytest.raises(stop):
            parent.execute("sub_rlm_batched([spin, 'sub_rlm(context)'], spin)", {"spin": SPIN})
        calls = len(lm.requests)
        eventually(lambda: not leftovers(parent))
        eventually(lambda: not any(in_a_sandbox(path.stem) for path in workspace.glob("*.pid")))
        assert len(lm.requests) == calls
        assert value(parent, "sub_rlm('SUBMIT(\"still works\")')") == "still works"


def test_a_stopped_cell_starts_none_of_the_children_that_were_queued():
    release, together = threading.Event(), threading.Barrier(8, action=lambda: parent.interrupt(), timeout=60)
    lm = ScriptedLM(lambda prompt: (together.wait(), release.wait(60), OBEY)[-1])
    with DaytonaInterpreter(sub_lm=lm) as parent:
        with pytest.raises(ExecutionInterrupted):
            parent.execute("sub_rlm_batched('SUBMIT(1)', contexts=range(20))")
        eventually(lambda: not leftovers(parent))  # while the model has yet to reply
        release.set()
    assert len(lm.requests) == 8

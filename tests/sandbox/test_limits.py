import subprocess
import sys
import threading

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError

from fleet_rlm import ConfigurationError, DaytonaInterpreter, Limits, SandboxSpec


def test_a_bad_limit_or_spec_is_named():
    with pytest.raises(ConfigurationError, match="output_bytes"):
        Limits(output_bytes=0)
    with pytest.raises(ConfigurationError, match="memory_gb"):
        SandboxSpec(memory_gb=1)


def test_output_keeps_its_head_and_tail_and_the_next_cell_starts_afresh(provider):
    with DaytonaInterpreter(limits=Limits(output_bytes=8)) as interp:
        assert (
            interp.execute("print('head' + '.' * 10**6 + 'end')")
            == "head\n[... 1,000,000 bytes of output cut ...]\nend\n"
        )
        assert interp.execute("print('1234567')") == "1234567\n"
        assert interp.execute("'x' * 100") == "xxxx\n[... 92 characters cut ...]\nxxxx"


@pytest.mark.slow
def test_printing_200_mb_grows_the_host_by_under_20_mb():
    program = """
from resource import *
from fleet_rlm import DaytonaInterpreter
with DaytonaInterpreter() as interp:
    interp.execute("1")
    before = getrusage(RUSAGE_SELF).ru_maxrss
    assert interp.execute("for _ in range(200): print('x' * 2**20)\\nprint('end')").endswith("x\\nend\\n")
    print(getrusage(RUSAGE_SELF).ru_maxrss - before)
"""
    kib = int(subprocess.check_output([sys.executable, "-c", program])) / (1024 if sys.platform == "darwin" else 1)
    assert kib < 20 * 1024


@pytest.mark.contract
def test_values_are_bounded_in_each_direction(provider):
    tools = {"size": len, "big": lambda: "x" * 2000}
    with DaytonaInterpreter(tools=tools, limits=Limits(value_bytes=1000, value_depth=10)) as interp:
        for code, variables, limit in [
            ("1", {"x": "x" * 2000}, "value_bytes"),
            ("SUBMIT('x' * 2000)", None, "value_bytes"),
            ("size('x' * 2000)", None, "value_bytes"),
            ("big()", None, "value_bytes"),
            ("x = []\nfor _ in range(9): x = [x] * 50\nSUBMIT(x)", None, "value_bytes"),
            ("x = []\nfor _ in range(20): x = [x]\nSUBMIT(x)", None, "value_depth"),
        ]:
            with pytest.raises(CodeExecutionError, match=f"Limits.{limit}"):
                interp.execute(code, variables)
        assert interp.execute(f"size('x' * 900)  # {'code is no value ' * 10_000}") == "900"


def test_a_call_past_the_limit_on_tool_calls_is_refused(provider):
    released = threading.Event()
    code = """
from concurrent.futures import ThreadPoolExecutor, as_completed
pool = ThreadPoolExecutor(3)
calls = [pool.submit(wait) for _ in range(3)]
next(as_completed(calls)).exception()
"""
    with DaytonaInterpreter(tools={"wait": released.wait}, limits=Limits(tool_calls=2)) as interp:
        assert "More than 2 tool calls" in interp.execute(code)
        released.set()
        assert interp.execute("sum(call.exception() is None for call in calls)") == "2"


@pytest.mark.contract
def test_files_that_carried_values_are_removed(interp):
    interp.tools["echo"] = lambda value: value
    for letter in "abc":
        interp.execute("SUBMIT(echo(text))", {"text": letter * 200_000})
    interp.execute("1", {"other": 1})
    assert interp.execute("import os; os.listdir(os.environ['FLEET_RLM_ROOT'] + '/transfer')") == "[]"

"""The offline provider beside DSPy's LocalInterpreter and Monty, in turns, with each result checked.

uv run python benchmarks/local.py [NAME ...]
"""

import json
import logging
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

import dspy
from dspy_monty_interpreter import MontyInterpreter
from report import peak_growth_mb, print_table, timed

from fleet_rlm import DaytonaInterpreter, SandboxPool
from fleet_rlm.testing import ScriptedLM

logging.getLogger("dspy.predict.rlm").setLevel(logging.ERROR)  # Each run warns that Monty has no sub-agents.

ours = DaytonaInterpreter.factory(provider="offline")
ALL = {"ours": ours, "Local": dspy.LocalInterpreter, "Monty": MontyInterpreter}


@contextmanager
def using(factory):
    interp = factory()
    try:
        yield interp
    finally:
        interp.shutdown()


def check(result, expected):
    assert str(result).strip() == str(expected), result


def in_turns(measure, rounds, factories=ALL):
    """Each factory's median, after a round that warms up. They take turns, so drift affects all alike."""
    samples = {name: [] for name in factories}
    for _ in range(rounds + 1):
        for name, factory in factories.items():
            time.sleep(0.1)  # for what the last one does in the background
            samples[name].append(measure(factory))
    return {name: median(values[1:]) for name, values in samples.items()}


def with_pool(measure, rounds):
    with SandboxPool(1, provider="offline") as pool:
        return in_turns(measure, rounds, ALL | {"pool": pool})


def first_result(factory):
    started = time.perf_counter()
    with using(factory) as interp:
        check(interp.execute("6 * 7"), 42)
        return time.perf_counter() - started


def cells(factory, count, pause):
    with using(factory) as interp:
        interp.execute("x = 0")
        times = []
        for n in range(count):
            time.sleep(pause) if pause else None
            with timed(times):
                result = interp.execute("x += 1\nx")
            check(result, n + 1)
        return median(times)


def tool_calls(factory, count=500):
    with using(factory) as interp:
        interp.tools["double"] = lambda n: 2 * n
        interp.execute("double(1)")
        with timed(times := []):
            result = interp.execute(f"total = 0\nfor n in range({count}):\n    total += double(n)\ntotal")
        check(result, count * (count - 1))
        return times[0] / count


def log(size):
    draw = random.Random(size)
    block = "".join(f"12:{n % 60:02} worker-{draw.randrange(99)} took {draw.random()} s\n" for n in range(3000))
    return block[:100_000] * (size // 100_000)


def ten_steps(factory, value, code, expected):
    with using(factory) as interp:
        interp.execute("1")
        with timed(times := []):
            for _ in range(10):
                check(interp.execute(code, {"value": value}), expected)
        return times[0]


def string_steps(size):
    return partial(ten_steps, value=log(size), code="len(value)", expected=size)


def scaling():
    sizes = {"1 GB": string_steps(10**9), "100 MB": string_steps(10**8)}
    seconds = in_turns(lambda steps: steps(ours), 5, sizes)
    large, small = seconds.values()
    return f"{milliseconds(large)} against {milliseconds(small)}, or {large / small:.1f} times"


def host_growth(name):
    """In a process of its own, since memory that earlier work has freed would hide it."""
    return json.loads(subprocess.check_output([sys.executable, __file__, "--growth", name]))


def measure_growth(name):
    steps = string_steps(10**8)
    first_result(ALL[name])
    return peak_growth_mb(lambda: steps(ALL[name]))


def rlm_call(factory):
    steps = ["lines = text.split()", "print(len(lines))", "n = double(len(lines))", "print(n)", "SUBMIT(answer=n)"]

    def double(n: int) -> int:
        return 2 * n

    rlm = dspy.RLM("text -> answer: int", tools=[double], interpreter_factory=factory)
    with dspy.context(lm=ScriptedLM.cells(*steps)), timed(times := []):
        answer = rlm(text="a b c").answer
    check(answer, 6)
    return times[0]


def fork():
    inputs = {"value": log(10**8)}
    times = []
    with using(ours) as interp:
        interp.execute("1", inputs)
        for _ in range(20):
            time.sleep(0.1)
            with timed(times):
                copy = interp.fork()
                result = copy.execute("len(value)", inputs)
            check(result, 10**8)
            copy.shutdown()
    return {"ours": median(times)}


def command(*arguments):
    times = []
    for _ in range(10):
        with timed(times):
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return median(times)


def documents():
    text = log(100_000)
    value = [f"{n:04}{text[4:]}" for n in range(1000)]
    return in_turns(partial(ten_steps, value=value, code="value[999][:4]", expected="0999"), 1)


unchecked = ALL | {"ours": DaytonaInterpreter.factory(provider="offline", checkpoints=False)}
WORK = {
    "start to first result": lambda: with_pool(first_result, 30),
    "cell, back to back, checkpoints off": lambda: in_turns(partial(cells, count=500, pause=0), 7, unchecked),
    "cell, 20 ms apart": lambda: in_turns(partial(cells, count=30, pause=0.02), 5),
    "host tool call": lambda: in_turns(tool_calls, 7),
    "100 MB string, ten steps": lambda: in_turns(string_steps(10**8), 2),
    "1,000 documents of 100 KB, ten steps": documents,
    "five-step RLM call": lambda: with_pool(rlm_call, 20),
    "fork with 100 MB, to the copy's first result": fork,
    "import fleet_rlm": lambda: {"ours": command("-c", "import fleet_rlm") - command("-c", "pass")},
    "fleet-rlm --help": lambda: {"ours": command("-m", "fleet_rlm", "--help")},
}
APART = {
    "1 GB string against 100 MB, ten steps, in ms": scaling,
    "host growth with the 100 MB string, in MB": lambda: {name: round(host_growth(name)) for name in ALL},
}


def chosen(works, wanted):
    return [(name, work) for name, work in works.items() if not wanted or any(word in name for word in wanted)]


def main(wanted):
    rows = []
    for name, work in chosen(WORK, wanted):
        seconds = work()
        ratio = f"{seconds['ours'] / seconds['Local']:.3g}" if "Local" in seconds else ""
        columns = [milliseconds(seconds[who]) if who in seconds else "" for who in ("ours", "pool", "Local", "Monty")]
        rows.append([name, *columns, ratio])
    print_table(["Work, in ms", "Ours", "From a pool", "Local", "Monty", "Ours / Local"], rows)
    for name, work in chosen(APART, wanted):
        print(f"{name}: {work()}")


def milliseconds(seconds):
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


if __name__ == "__main__":
    print(measure_growth(sys.argv[2])) if sys.argv[1:2] == ["--growth"] else main(sys.argv[1:])

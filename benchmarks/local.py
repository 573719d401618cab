"""The offline provider beside its peers, in turns, with each result checked: the table of docs/performance.md.

uv run --with ipykernel python benchmarks/local.py [WORDS ...]

WORDS choose the rows that have them. `small` is all but the rows of 100 MB and more, which are `large`.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median

import dspy
from peers import LIGHT, available_peers
from report import peak_growth_mb, print_table, timed

from fleet_rlm import DaytonaInterpreter, SandboxPool
from fleet_rlm.testing import ScriptedLM

ours = DaytonaInterpreter.factory(provider="offline")
ALL = {"Ours": ours, **LIGHT}
COLUMNS = ["Ours", "Local", "Monty", "Deno", "Jupyter"]
_HEAVY_ROUNDS = 3


@contextmanager
def using(factory):
    interp = factory()
    try:
        yield interp
    finally:
        interp.shutdown()


def check(result, expected):
    assert str(result).strip() == str(expected), result


def in_turns(measure, rounds, factories=ALL, heavy=()):
    """Each factory's median, after a round that warms up. They take turns, so drift affects all alike.

    The `heavy` peers take a second to start, so they take part in only a few rounds.
    """
    heavy = available_peers(heavy)
    samples = {name: [] for name in factories | heavy}
    for turn in range(rounds + 1):
        for name, factory in (factories | heavy if turn <= _HEAVY_ROUNDS else factories).items():
            time.sleep(0.1)  # for what the last one does in the background
            samples[name].append(measure(factory))
    return {name: median(values[1:]) for name, values in samples.items()}


def from_a_pool(measure, rounds):
    with SandboxPool(1, provider="offline") as pool:
        return in_turns(measure, rounds, {"Ours": pool, "Monty": ALL["Monty"]})


def first_result(factory):
    started = time.perf_counter()
    with using(factory) as interp:
        check(interp.execute("6 * 7"), 42)
        return time.perf_counter() - started


def cells(count, pause, factory):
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
    large, small = in_turns(lambda steps: steps(ours), 5, sizes).values()
    return {"Ours": large, "100 MB": small}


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
    return {"Ours": median(times)}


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


@dataclass
class Row:
    """The target is a ratio to the figure of `beside`, or with none, a bound in the row's own unit."""

    name: str
    measure: Callable[[], dict[str, float]]
    target: float
    beside: str | None = "Local"
    scale: int = 1000

    def run(self):
        figures = {name: figure * self.scale for name, figure in self.measure().items()}
        reached = figures["Ours"] / figures.get(self.beside, 1)
        ratio, target = (f"{reached:.3g}x {self.beside}", f"{self.target}x") if self.beside else ("", self.target)
        columns = [rounded(figures[name]) if name in figures else "" for name in COLUMNS]
        return [self.name, *columns, ratio, target, "yes" if reached <= self.target else "**no**"]


def rounded(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


unchecked = ALL | {"Ours": DaytonaInterpreter.factory(provider="offline", checkpoints=False)}
both = "Deno", "Jupyter"
SMALL = [
    Row("start to first result", partial(in_turns, first_result, 25, heavy=both), 0.4),
    Row("start to first result, from a warm pool", partial(from_a_pool, first_result, 15), 1.0, "Monty"),
    Row("cell, back to back, checkpoints off", partial(in_turns, partial(cells, 200, 0), 7, unchecked, both), 1.0),
    Row("cell, 20 ms apart", partial(in_turns, partial(cells, 20, 0.02), 5, heavy=both), 1.0),
    Row("host tool call", partial(in_turns, tool_calls, 7, heavy=["Deno"]), 0.7),
    Row("five-step RLM call", partial(in_turns, rlm_call, 15, heavy=["Deno"]), 0.75),
    Row("five-step RLM call, from a warm pool", partial(from_a_pool, rlm_call, 10), 1.0, "Monty"),
    Row("`import fleet_rlm`", lambda: {"Ours": command("-c", "import fleet_rlm") - command("-c", "pass")}, 20, None),
    Row("`fleet-rlm --help`", lambda: {"Ours": command("-m", "fleet_rlm", "--help")}, 300, None),
]
LARGE = [
    Row("100 MB string, ten steps", lambda: in_turns(string_steps(10**8), 2), 0.033),
    Row("the host's growth with 100 MB, in MB", lambda: {name: host_growth(name) for name in ALL}, 30, None, scale=1),
    Row("1,000 documents of 100 KB, ten steps", documents, 0.1),
    Row("1 GB string, ten steps", scaling, 12, "100 MB"),
    Row("`fork()` with 100 MB, to the copy's first result", fork, 20, None),
]


def main(wanted):
    rows = [
        row.run()
        for size, group in (("small", SMALL), ("large", LARGE))
        for row in group
        if not wanted or size in wanted or any(words in row.name for words in wanted)
    ]
    print_table(["Work, in ms", *COLUMNS, "Ratio", "Target", "Met"], rows)


if __name__ == "__main__":
    print(measure_growth(sys.argv[2])) if sys.argv[1:2] == ["--growth"] else main(sys.argv[1:])

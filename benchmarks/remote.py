"""The daytona provider, through the real SDK, against the emulator with a 100 ms round trip. Each result is checked.

uv run python benchmarks/remote.py [NAME ...]
"""

import importlib
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from unittest import mock
from zlib import crc32

import pandas as pd
from report import emulator_process, print_table, timed

from fleet_rlm import DaytonaInterpreter, SandboxPool

ROUND_TRIP_MS = 100
FROM_THREADS = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(32) as threads:
    total = sum(threads.map(slow_double, range(32)))
total
"""


def slow_double(n):
    time.sleep(0.05)
    return 2 * n


@contextmanager
def started():
    with DaytonaInterpreter(tools={"double": lambda n: 2 * n, "slow_double": slow_double}) as interp:
        interp.execute("import concurrent.futures.thread, time")
        yield interp


def seconds(interp, code, expected, variables=None):
    with timed(times := []):
        result = interp.execute(code, variables)
    assert result.strip() == str(expected), result
    return times[0]


def cells(count, pause):
    with started() as interp:
        return [time.sleep(pause) or seconds(interp, f"{n} + 1", n + 1) for n in range(count)]


def tool_calls(count, pause):
    """Timed in the sandbox. The pause is a slow tool's, as that of `llm_query` is."""
    code = "pause()\nstart = time.perf_counter()\nassert double(21) == 42\ntime.perf_counter() - start"
    with started() as interp:
        interp.tools["pause"] = lambda: time.sleep(pause)
        return [float(interp.execute(code)) for _ in range(count)]


def calls_from_threads(count, pause):
    """The whole cell, whose own round trip is one of those counted."""
    with started() as interp:
        return [time.sleep(pause) or seconds(interp, FROM_THREADS, 32 * 31) for _ in range(count)]


def first_result(factory=DaytonaInterpreter):
    start = time.perf_counter()
    with factory() as interp:
        seconds(interp, "6 * 7", 42)
        return time.perf_counter() - start


def starts(count, pause):
    first_result()
    return [time.sleep(pause) or first_result() for _ in range(count)]


def first_starts():
    return [float(subprocess.check_output([sys.executable, __file__, "--first-start"])) for _ in range(5)]


def pooled_starts():
    with SandboxPool(1) as pool:
        return [time.sleep(1.5) or first_result(pool) for _ in range(10)]


ROUND_TRIPS = {
    "cell": (1.2, partial(cells, 30, 0.02)),
    "cell after a 30 s pause": (1.2, partial(cells, 2, 30)),
    "tool call": (1.2, partial(tool_calls, 15, 0)),
    "tool call after a 30 s pause": (1.2, partial(tool_calls, 2, 30)),
    "32 tool calls of 50 ms from threads": (3, partial(calls_from_threads, 10, 0.2)),
    "32 tool calls of 50 ms from threads, 6 s apart": (3, partial(calls_from_threads, 3, 6)),
    "start to first result": (6, partial(starts, 10, 0.2)),
    "start to first result, connections closed": (6, partial(starts, 3, 9)),
    "start to first result, a process's first": (9, first_starts),
    "start to first result, from a warm pool": (1, pooled_starts),
}


def inputs():
    """For each: the value, its size in bytes, and an expression that depends on all of it."""
    draw = random.Random(0)

    def log(size):
        lines = (f"12:{n % 60:02} worker-{draw.randrange(99)} took {draw.random()} s\n" for n in range(size // 20))
        return "".join(lines)[:size]

    def text(value):
        return value, len(value.encode()), "crc32(value.encode())"

    def binary(size):
        return draw.randbytes(size), size, "crc32(value)"

    documents = [log(10_000) for _ in range(1000)]
    frame = pd.DataFrame({"id": range(500_000), "score": [draw.random() for _ in range(500_000)]})
    return {
        "10 MB log": text(log(10**7)),
        "10 MB of random bytes": binary(10**7),
        "1,000 documents of 10 KB": (documents, 10**7, "crc32(''.join(value).encode())"),
        "DataFrame of 500,000 rows": (frame, frame.memory_usage().sum(), "crc32(value.to_numpy().tobytes())"),
        "50 KB log": text(log(50_000)),
        "50 KB of random Chinese characters": text("".join(chr(draw.randrange(0x4E00, 0x9FA0)) for _ in range(16_667))),
        "50 KB of random bytes": binary(50_000),
        "5 KB log": text(log(5000)),
        "5 KB of random bytes": binary(5000),
    }


@contextmanager
def counting_sent_bytes():
    """All that this process writes to TCP sockets, HTTP's headers included."""
    counts = []

    def counted(send):
        def method(self, *arguments):
            sent = send(self, *arguments)
            counts.append(sent if self.family == socket.AF_INET else 0)
            return sent

        return method

    with ExitStack() as stack:
        for name in ("send", "sendmsg"):
            stack.enter_context(mock.patch.object(socket.socket, name, counted(getattr(socket.socket, name))))
        yield counts


def ten_steps(value, code):
    """The bytes sent, and the first step's seconds."""
    expected = eval(code, {"crc32": crc32, "value": value})
    with started() as interp:
        interp.execute("from zlib import crc32" + "\nimport pandas" * isinstance(value, pd.DataFrame))
        with counting_sent_bytes() as counts:
            times = [seconds(interp, code, expected, {"value": value}) for _ in range(10)]
    return sum(counts), times[0]


def input_rows():
    for name, (value, size, code) in inputs().items():
        sent, first_step = ten_steps(value, code)
        sent -= ten_steps(None, "0".ljust(len(code)))[0]  # what the same steps cost with no input
        yield name, f"{size:,}", f"{sent:,}", f"{sent / size:.3f}", round_trips(first_step)


def round_trips(seconds):
    return f"{seconds * 1000 / ROUND_TRIP_MS:.2f}"


def round_trip_rows(is_wanted):
    for name, (target, work) in ROUND_TRIPS.items():
        if is_wanted(name):
            times = work()
            yield name, round_trips(median(times)), round_trips(max(times)), target


def main(wanted):
    def is_wanted(name):
        return not wanted or any(word in name for word in wanted)

    with emulator_process("daytona", ROUND_TRIP_MS):
        print_table(["Work, in round trips", "Median", "Slowest", "Target"], round_trip_rows(is_wanted))
        if is_wanted("inputs"):
            header = ["Input, over ten steps", "Bytes", "Sent", "Sent / size", "First step, in round trips"]
            print_table(header, input_rows())


if __name__ == "__main__":
    if sys.argv[1:] == ["--first-start"]:
        importlib.import_module("fleet_rlm.providers.daytona.v2.provider")  # Loading the SDK is not counted.
        print(first_result())
    else:
        main(sys.argv[1:])

"""Many `dspy.RLM` runs at once through `run_batch`, against the emulator. Each answer is checked.

uv run python benchmarks/fleet.py [RUNS [CONCURRENCY [MODEL_SECONDS]]]
"""

import resource
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

import dspy
import psutil
from report import emulator_process, print_table, timed

from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, run_batch
from fleet_rlm.testing import ScriptedLM

USUAL_DESCRIPTOR_LIMIT = 1024
HOST = psutil.Process()


def double(n: int) -> int:
    return 2 * n


def model(seconds):
    def reply(prompt):
        time.sleep(seconds)
        code = "SUBMIT(answer=total)" if "total = " in prompt else "total = double(sum(map(int, numbers.split())))"
        return {"plan": "Add them up.", "code": code}

    return ScriptedLM(reply)


def usage(emulator):
    return {
        "Sandboxes": len(emulator.children()),  # Each running sandbox is one tree of processes.
        "Memory, MB": HOST.memory_info().rss / 1e6,
        "Threads": HOST.num_threads(),
        "Descriptors": HOST.num_fds(),
    }


@contextmanager
def peaks_of(measure):
    peaks, done = Counter(), threading.Event()

    def watch():
        nonlocal peaks
        while not done.wait(2):
            peaks |= Counter(measure())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def check_batch(runs, concurrency, model_seconds):
    rlm = dspy.RLM("numbers -> answer: int", tools=[double], interpreter_factory=DaytonaInterpreter)
    inputs = [{"numbers": f"{n} " * 1000} for n in range(runs)]
    with dspy.context(lm=(lm := model(model_seconds))):
        results = run_batch(rlm, inputs, concurrency=concurrency)
    errors = Counter(repr(result) for result in results if isinstance(result, Exception))
    assert not errors, errors
    assert [result.answer for result in results] == [2000 * n for n in range(runs)]
    assert len(lm.requests) == 2 * runs, "a step was repeated"


def main(runs=1000, concurrency=200, model_seconds=10):
    with emulator_process("daytona", 100) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_DESCRIPTOR_LIMIT, USUAL_DESCRIPTOR_LIMIT))
        emulator = psutil.Process(server.pid)
        check_batch(1, 1, 0)  # What is loaded once is not a cost of each sandbox.
        time.sleep(10)  # for the SDK's clients to close
        before, cpu_before = usage(emulator), time.process_time()
        with peaks_of(lambda: usage(emulator)) as peak, timed(times := []):
            check_batch(runs, concurrency, model_seconds)
        cpu = time.process_time() - cpu_before
        assert not DaytonaSandboxRuntime().list_sandboxes(), "sandboxes were left"
        time.sleep(10)
        after = usage(emulator)
    print(f"{runs:,} runs were right, in {times[0]:.0f} s. Each took {cpu / runs * 1000:.0f} ms of the host's CPU.\n")
    rows = [
        [name, round(idle), round(peak[name]), round(after[name]), f"{(peak[name] - idle) / peak['Sandboxes']:.2f}"]
        for name, idle in before.items()
    ]
    print_table(["On the host", "Before", "Peak", "After", "Per sandbox"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

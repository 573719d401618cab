"""Many cells and many faults in one session: is any state lost, anything run twice, or anything left behind?

uv run python benchmarks/soak.py [--cells 10000] [--faults 1000] [--provider NAME]
"""

import argparse
import gc
import json
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
from dspy.primitives.code_interpreter import CodeExecutionError

from fleet_rlm import DaytonaInterpreter, Limits
from fleet_rlm.testing import Emulator

# Each cell counts in three places: a variable, a file, which no rollback undoes, and the host.
STEP = "total += {n}; os.write(ledger, b'{n}\\n'); assert record({n}) == {n}; print(total)\n"
# name: the code after the step, whether the step's variable survives, and how often to draw it
CELL_FAULTS = {
    "exception": ("1 / 0", True, 10),
    "recursion": ("(f := lambda: f())()", True, 10),
    "memory": ("bytearray(2**40)", True, 10),
    "interrupt": ("interrupt()\nwhile True: pass", True, 10),
    "flood": ("print('x' * 10**6); 1 / 0", True, 5),
    "endless loop": ("while True: pass", True, 2),
    "hung tool": ("hang()", True, 2),
    "loop in C": ("sum(range(10**13))", False, 2),
    # Not signal.pause(): the stop may come as a message first, and its late signal would end that wait.
    "swallowed interrupt": ("try: interrupt(); time.sleep(600)\nfinally: time.sleep(600)", False, 2),
    "segfault": ("ctypes.string_at(0)", False, 20),
    "exit": ("os._exit(1)", False, 20),
}
SLOW_FAULTS = ("endless loop", "hung tool", "loop in C")
WRITE = "POST .*/(stdin|input)$"
NETWORK_FAULTS = {
    "cut stream": (lambda faults: faults.cut_streams(), 20),
    "dropped request": (lambda faults: faults.drop_request(WRITE), 15),
    "lost reply": (lambda faults: faults.lose_reply(WRITE), 20),
    "delay": (lambda faults: faults.delay(WRITE, 0.05), 10),
    "429": (lambda faults: faults.fail(WRITE, 429), 10),
    "502": (lambda faults: faults.fail(WRITE, 502), 10),
    "evicted logs": (lambda faults: faults.evict_logs(), 6),
    "silent stream": (lambda faults: faults.silence_streams(), 2),
}


def spare_pool_threads():
    """A bounded pool grows when jobs overlap, and keeps the idle threads. Each pool's first still counts."""
    frames = sys._current_frames()
    idle = [thread for thread in threading.enumerate() if frames[thread.ident].f_code.co_name == "_worker"]
    return sum(not thread.name.endswith("_0") for thread in idle)


def held():
    gc.collect()
    host = psutil.Process()
    threads = host.num_threads() - spare_pool_threads()
    return {"processes": len(host.children(recursive=True)), "threads": threads, "files": host.num_fds()}


def run_cells(emulator, cells, plan):
    calls, released = Counter(), threading.Event()
    interp = DaytonaInterpreter(limits=Limits(outage_seconds=10, output_bytes=10_000))
    interp.tools.update(record=lambda n: calls.update([n]) or n, hang=released.wait, interrupt=interp.interrupt)
    with interp:
        interp.execute(
            "import ctypes, os, time\ntotal = 0\nledger = os.open('ledger', os.O_CREAT | os.O_WRONLY | os.O_APPEND)"
        )
        total = 0
        for n in range(cells):
            fault = plan.get(n)
            if fault in NETWORK_FAULTS:
                NETWORK_FAULTS[fault][0](emulator.faults)
            code, survives, _ = CELL_FAULTS.get(fault, ("", True, 0))
            interp.execute_timeout = 1 if fault in SLOW_FAULTS else 60
            try:
                text = interp.execute(STEP.format(n=n) + code)
                assert not code, f"cell {n}: {fault} raised nothing"
            except CodeExecutionError as error:
                text = str(error)
                assert code, f"cell {n} failed after {fault}: {text}"
            assert text.startswith(f"{total + n}\n"), (
                f"cell {n} after {plan.get(n - 1)}, {fault}: not {total + n}: {text[:500]!r}"
            )
            total += n * survives
        released.set()
        ledger = interp.run_cell("[int(line) for line in open('ledger')]").value
    assert ledger == list(range(cells)), "a cell did not run exactly once"
    assert calls == Counter(range(cells)), "a tool call did not run exactly once"


def soak(provider, cells, faults, seed):
    dice = random.Random(seed)
    kinds = CELL_FAULTS | (NETWORK_FAULTS if provider != "offline" else {})
    drawn = dice.choices(list(kinds), [kind[-1] for kind in kinds.values()], k=faults)
    with ExitStack() as stack:
        tempfile.tempdir = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(setattr, tempfile, "tempdir", None)
        os.environ["FLEET_RLM_PROVIDER"] = provider
        emulator = None if provider == "offline" else stack.enter_context(Emulator())
        os.environ.update(emulator.environment[provider] if emulator else {})

        def measure(plan, cells):
            run_cells(emulator, cells, plan)
            time.sleep(10 if emulator else 0.5)  # An SDK client closes once its connections have expired.
            return held() | {"temporary files": sum(1 for _ in Path(tempfile.tempdir).rglob("*"))}

        run_cells(emulator, 1, {})  # The first two runs start what a process keeps: the shared loop, the fork server.
        before = measure({}, 10)
        started = time.monotonic()
        after = measure(dict(zip(dice.sample(range(cells), faults), drawn, strict=True)), cells)
        left = {name: after[name] - before[name] for name in after}
        left["sandboxes"] = len(emulator.sandboxes) if emulator else 0
        report = {"provider": provider, "cells": cells, "seconds": round(time.monotonic() - started), "left": left}
        print(json.dumps(report | {"faults": Counter(drawn), "fired": emulator and emulator.faults.fired}), flush=True)
        assert max(left.values()) <= 0, f"something was left behind; the threads are {threading.enumerate()}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", action="append")
    parser.add_argument("--cells", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.provider or ["offline", "daytona", "daytona-v0"]:
        soak(name, options.cells, options.faults, options.seed)

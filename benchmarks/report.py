"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"


@contextmanager
def timed(times):
    started = time.perf_counter()
    yield
    times.append(time.perf_counter() - started)


@contextmanager
def emulator_process(provider, latency_ms):
    """The emulator, selected, in a process of its own so that its work is not counted as the host's."""
    command = [sys.executable, "-m", "fleet_rlm", "emulator", "--latency-ms", str(latency_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            os.environ.update(json.loads(server.stdout.readline())[provider])
            yield server
        finally:
            server.terminate()


def peak_growth_mb(work):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = peak()
    work()
    return (peak() - before) / 1e6


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()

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


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()

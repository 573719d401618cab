"""Branch coverage inside offline sandboxes, for `make coverage`.

coverage.py cannot run there: a sandbox's processes are confined, close their descriptors, and end by SIGKILL. So a
small tracer appends each new jump to a file at once, in a folder that this plugin lets the sandboxes write.
"""

import ast
import opcode
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import coverage
import pytest

from fleet_rlm.providers.offline import exposure, launch

TRACER = """
def start_tracing(driver, path):
    import os, resource, sys, threading
    seen = set()

    def on_call(frame, *_):
        file, outside = frame.f_code.co_filename, -frame.f_code.co_firstlineno
        if not file.startswith(driver):
            return None
        last = outside if frame.f_lineno + outside <= 0 else frame.f_lineno  # A generator goes on where it was.

        def on_event(frame, event, _):
            nonlocal last
            if event == "line" or (event == "return" and frame.f_code.co_code[frame.f_lasti] != YIELD):
                jump = file, last, (last := frame.f_lineno if event == "line" else outside)
                if jump not in seen:
                    seen.add(jump)
                    try:
                        if not 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < 2**30:  # or the log is too large
                            os.write(log := os.open(path, os.O_WRONLY | os.O_APPEND), (repr(jump) + "\\n").encode())
                            os.close(log)
                    except OSError:
                        pass
            return on_event

        return on_event

    sys.settrace(on_call)
    threading.settrace(on_call)
"""


@pytest.fixture(scope="session", autouse=True)
def traced_drivers():
    folder = Path(tempfile.mkdtemp())
    (log := folder / "jumps").touch()
    plan = launch.Plan
    start = f"YIELD = {opcode.opmap['YIELD_VALUE']}\nstart_tracing({(exposure.DRIVER, launch._JAIL)!r}, {str(log)!r})\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_BOOT", TRACER + start + launch._BOOT)
        patch.setattr(launch, "Plan", lambda writable, **rest: plan(writable=[*writable, str(folder)], **rest))
        yield
    jumps = defaultdict(set)
    for file, *jump in map(ast.literal_eval, set(log.read_text().splitlines())):
        jumps[file].add(tuple(jump))
    data = coverage.CoverageData(Path(__file__).parents[2] / ".coverage", suffix=f"driver.{os.getpid()}")
    data.add_arcs(jumps)
    data.write()
    shutil.rmtree(folder)

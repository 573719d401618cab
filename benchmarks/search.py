"""`search_files` in an offline sandbox beside ripgrep, in turns, with each result checked against ripgrep's.

uv run python benchmarks/search.py [NAME ...]
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from report import print_table, timed

from fleet_rlm import DaytonaInterpreter

ROUNDS = 5
LITERAL, REGEX = "No space left", r"timeout after \d+ ?ms"
# name, input, pattern, whether case is ignored, and the targets with and without rg
CASES = [
    ("300 MB, a literal", "one", LITERAL, False, (2, 7)),
    ("300 MB, a case-blind regex", "one", REGEX, True, (2, 8)),
    ("300 MB, three case-blind words", "one", "timeout|refused|no space", True, (2, 8)),
    ("300 MB in 300 files, a literal", "rotated", LITERAL, False, (2, 7)),
    ("20,000 small files, a literal", "small", LITERAL, False, (None, None)),
]
SEARCH = """
import os
os.environ["PATH"] = {programs!r}
print(len(search_files({pattern!r}, {path!r}, ignore_case={blind})))
"""
MAKE = """
import os
for number in range({files}):
    folder = f"{name}/{{number // 100}}"
    os.makedirs(folder, exist_ok=True)
    with open(f"{{folder}}/{{number}}.log", "w") as file:
        for piece in range({pieces}):
            start = (number * {size}) % len(log)
            file.write(log[start : start + {size}])
"""
INPUTS = {"one": (1, 300, 10**6), "rotated": (300, 1, 10**6), "small": (20_000, 1, 2000)}


def a_megabyte_of_log():
    rng = random.Random(0)
    lines = [
        f"2026-03-01T10:{rng.randrange(60):02}:{rng.randrange(60):02}Z INFO worker-{rng.randrange(9)} "
        f"id={rng.getrandbits(48):x} GET /api/v1/items status=200 took {rng.randrange(999)} ms"
        for _ in range(10_000)
    ]
    lines[2500] = "2026-03-01T10:00:00Z ERROR write failed: No space left on device"
    lines[7500] = "2026-03-01T10:00:00Z WARN upstream Timeout after 3000 ms"
    return "".join(line.ljust(99) + "\n" for line in lines)


def measure(interp, host_folder, name, pattern, blind):
    """Median seconds of rg, and of a cell with and without it."""
    command = ["rg", "--no-config", "--line-number", *["-i"] * blind, pattern, name]
    times = [], [], []
    for _ in range(ROUNDS + 1):
        time.sleep(0.1)
        with timed(times[0]):
            expected = subprocess.run(command, cwd=host_folder, capture_output=True, check=True).stdout.count(b"\n")
        for programs, samples in zip((str(Path(shutil.which("rg")).parent), "/nowhere"), times[1:], strict=True):
            time.sleep(0.1)
            with timed(samples):
                found = interp.execute(SEARCH.format(programs=programs, pattern=pattern, path=name, blind=blind))
            assert int(found) == expected, found
    return [median(samples[1:]) for samples in times]


def main():
    cases = [case for case in CASES if all(word in case[0] for word in sys.argv[1:])]
    log, rows = a_megabyte_of_log(), []
    with tempfile.TemporaryDirectory() as folder, DaytonaInterpreter(provider="offline") as interp:
        for name in {case[1] for case in cases}:
            make = MAKE.format(name=name, **dict(zip(("files", "pieces", "size"), INPUTS[name], strict=True)))
            interp.execute(make, {"log": log})
            subprocess.run([sys.executable, "-c", f"log = open(0).read()\n{make}"], input=log.encode(), cwd=folder)
        for title, name, pattern, blind, targets in cases:
            theirs, *ours = measure(interp, folder, name, pattern, blind)
            row = [title, f"{theirs * 1000:.0f}"]
            for seconds, target in zip(ours, targets, strict=True):
                row += [f"{seconds * 1000:.0f}", f"{seconds / theirs:.1f}x" + (f" ({target}x)" if target else "")]
            rows.append(row)
    print_table(["Work, in ms", "`rg`", "Ours with `rg`", "Ratio (target)", "Ours without", "Ratio (target)"], rows)


if __name__ == "__main__":
    main()

"""The docker provider, in turns with the bare `docker` command on the same engine and image. Each result is checked.

uv run python benchmarks/containers.py
"""

import subprocess
import time
from contextlib import contextmanager
from statistics import median
from zlib import crc32

from report import print_table, timed

from fleet_rlm import DaytonaInterpreter
from fleet_rlm.providers.docker.images import DEFAULT_IMAGE

RUN = ["run", "--rm", "--network=none"]
CHECKSUM = "import sys, zlib; print(zlib.crc32(sys.stdin.buffer.read()))"


def docker(*arguments, stdin=b""):
    return subprocess.check_output(["docker", *arguments], input=stdin).decode().strip()


def sandbox():
    return DaytonaInterpreter(provider="docker")


@contextmanager
def bare_container():
    container = docker(*RUN, "--detach", DEFAULT_IMAGE, "sleep", "600")
    try:
        yield container
    finally:
        docker("kill", container)


def seconds(expected, work, *arguments, **options):
    with timed(times := []):
        result = work(*arguments, **options)
    assert result.strip() == str(expected), result
    return times[0]


def start():
    interp = sandbox()
    try:
        ours = seconds(42, interp.execute, "6 * 7")
    finally:
        interp.shutdown()
    return ours, seconds(42, docker, *RUN, DEFAULT_IMAGE, "python3", "-c", "print(6 * 7)")


def cell(interp, container):
    time.sleep(0.02)
    return seconds(42, interp.execute, "6 * 7"), seconds(42, docker, "exec", container, "echo", "42")


def large_input(container):
    text = "".join(f"line {n:014}\n" for n in range(5_000_000))
    data = text.encode()
    with sandbox() as interp:
        interp.execute("from zlib import crc32")
        ours = seconds(crc32(data), interp.execute, "crc32(value.encode())", {"value": text})
        ours += sum(seconds(len(text), interp.execute, "len(value)", {"value": text}) for _ in range(9))
    return ours, seconds(crc32(data), docker, "exec", "-i", container, "python3", "-c", CHECKSUM, stdin=data)


def row(name, bare_command, turns):
    ours, bare = (median(times) * 1000 for times in zip(*turns, strict=True))
    return name, f"{ours:,.1f}", bare_command, f"{bare:,.1f}", f"{ours / bare:.3f}x"


def main():
    with bare_container() as container, sandbox() as interp:
        interp.execute("1")
        rows = [
            row("start to first result", "`docker run` of Python", [start() for _ in range(5)]),
            row("cell, 20 ms apart", "`docker exec` of `echo`", [cell(interp, container) for _ in range(20)]),
            row("100 MB string, ten steps", "`docker exec -i`, once", [large_input(container) for _ in range(3)]),
        ]
    print_table(["Work, in ms", "Ours", "Beside", "Bare", "Ratio"], rows)


if __name__ == "__main__":
    main()

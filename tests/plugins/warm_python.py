"""Runs `python -m fleet_rlm` for each request on stdin, in a fork that has the dependencies imported already.

Those imports are most of a command's time. fleet_rlm itself is imported afresh, and the fork ends as any program does.
"""

import gc
import importlib
import os
import pickle
import runpy
import sys

DEPENDENCIES = ["dspy.predict.rlm", "dspy.clients.lm", "rich.markdown", "tenacity", "typer"]


def fork_for_each_request():
    """Replies with each fork's exit code. Only a fork returns, with its request."""
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        if not (child := os.fork()):
            return request
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":
    for name in DEPENDENCIES:
        importlib.import_module(name)
    gc.freeze()
    sys.argv[1:], environment, cwd, stdin, outputs = fork_for_each_request()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    reading, writing = os.pipe()
    os.write(writing, stdin)
    os.close(writing)
    for number, descriptor in enumerate([reading, *(os.open(path, os.O_WRONLY | os.O_CREAT) for path in outputs)]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    runpy.run_module("fleet_rlm", run_name="__main__", alter_sys=True)

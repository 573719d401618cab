"""The other places where users run a model's Python."""

import functools
import logging
import subprocess
import sys

import dspy
from dspy.primitives.sandbox_bundle import SandboxBundleError
from dspy_monty_interpreter import MontyInterpreter

logging.getLogger("dspy.predict.rlm").setLevel(logging.ERROR)  # Each run warns that Monty has no sub-agents.


class Deno(dspy.PythonInterpreter):
    """DSPy's default interpreter."""

    def provide_dspy(self):
        raise SandboxBundleError("The sub-agents' packages would have to be downloaded.")


class Jupyter:
    """An IPython kernel, through Jupyter's own client. It has no host tools, so it cannot serve an RLM."""

    def __init__(self):
        from jupyter_client.manager import start_new_kernel

        self._kernel, self._client = start_new_kernel(stderr=subprocess.DEVNULL)

    def execute(self, code):
        messages = []
        self._client.execute_interactive(code, output_hook=messages.append, timeout=60)
        results = (message for message in messages if message["msg_type"] == "execute_result")
        return next((result["content"]["data"]["text/plain"] for result in results), None)

    def shutdown(self):
        self._client.stop_channels()
        self._kernel.shutdown_kernel(now=True)


LIGHT = {"Local": dspy.LocalInterpreter, "Monty": MontyInterpreter}
_HEAVY = {"Deno": Deno, "Jupyter": Jupyter}


def available_peers(names):
    return {name: _HEAVY[name] for name in names if _works(name)}


@functools.cache
def _works(name):
    try:
        peer = _HEAVY[name]()
        try:
            peer.execute("1")
        finally:
            peer.shutdown()
    except Exception as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return False
    return True

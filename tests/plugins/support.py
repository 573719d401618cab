"""Plain helpers that any test may import."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

import psutil

from fleet_rlm.providers.offline.fork_server import SERVER


def eventually(condition, *, within=30):
    """Wait until `condition()` gives something true, and give that."""
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {within} s"
        time.sleep(0.01)
    return result


@contextmanager
def http_server(handler, tls=None):
    """A server on loopback, in a thread. `handler` is a `BaseHTTPRequestHandler` class."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def step(code):
    """A scripted model's reply that runs this cell."""
    return {"plan": "Go on.", "code": code}


def refusal(status, message="No."):
    """A reply that `ScriptedServer` sends as an HTTP error."""
    error = ValueError(message)
    error.status = status
    return error


def offline_sandboxes():
    """The wardens that this process has started."""
    server = SERVER._running and SERVER._running[0].pid
    return {child for child in psutil.Process().children() if child.pid != server}


def in_a_sandbox(pid):
    """The live processes of our offline sandboxes that know themselves by this id."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError), open(f"/proc/{process.pid}/status") as status:
            if re.search(rf"^NSpid:.*\s{int(pid)}$", status.read(), re.MULTILINE):
                found.append(process)
    return found

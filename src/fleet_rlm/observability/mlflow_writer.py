"""A process that writes traces.

On a thread of the user's program, MLflow would hold the locks of its imports and its database for seconds at a time,
and a child that was forked meanwhile would wait for them for ever.
"""

import contextlib
import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.forks import hold_forks
from fleet_rlm.observability.mlflow_spans import Span
from fleet_rlm.observability.mlflow_store import experiment


class Writer:
    """The program's end of that process, which ends by itself when the program does."""

    def __init__(self) -> None:
        with hold_forks():
            self._connection, theirs = Pipe()
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],  # -P: the working folder may be someone else's repo.
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    start_new_session=True,  # A run that Ctrl-C stops has a trace too.
                )

    def write(self, settings: MlflowSettings, run_id: str, request: str, root: Span) -> str | None:
        """Write one trace. Returns the reason if that failed."""
        try:
            self._connection.send((dict(os.environ), settings, run_id, request, root))
            failure: str | None = self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            return "The process that writes traces has ended."
        return failure

    def stop(self) -> None:
        """End the process, and with it a trace that it is writing."""
        self.process.kill()
        self.process.wait()


def _serve(program: Connection) -> None:
    while True:
        environment, settings, run_id, request, root = program.recv()
        os.environ.clear()
        os.environ.update(environment)  # MLflow reads its credentials there, and they may have changed.
        try:
            with experiment(settings) as store:
                store.write(run_id, request, root)
        except Exception as error:
            program.send(str(error))
        else:
            program.send(None)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(sys.stdin.fileno()))

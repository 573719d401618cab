"""The `mlflow` command, as the leader of a process group that ends when its standard input closes."""

import os
import signal
import sys
import threading
from pathlib import Path

from fleet_rlm.observability.extras import load_mlflow
from fleet_rlm.observability.mlflow_store import make_local_store

assert sys.platform != "win32"


def _end_with_owner() -> None:
    os.read(0, 1)  # The pipe closes however the owner ends, also if it is killed.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_owner, daemon=True).start()
    load_mlflow()
    make_local_store(Path.cwd())
    from mlflow.cli import cli

    cli()

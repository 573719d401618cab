"""The `mlflow` command, as the leader of a process group that ends when its standard input closes."""

import os
import signal
import threading

from fleet_rlm.integrations.observability.extras import load_mlflow


def _end_with_owner() -> None:
    os.read(0, 1)  # The pipe closes however the owner ends, also if it is killed.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_owner, daemon=True).start()
    load_mlflow()
    from mlflow.cli import cli

    cli()

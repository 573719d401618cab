"""An MLflow server on loopback, over the store in the data folder."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from fleet_rlm.config.services import MlflowSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.forks import hold_forks
from fleet_rlm.observability import mlflow_tracing
from fleet_rlm.observability.extras import require, warn_once
from fleet_rlm.observability.mlflow_store import local_folder, local_uri
from fleet_rlm.threads import spawn

_HOST = "127.0.0.1"
_START_SECONDS = 120
_STOP_SECONDS = 5


@contextmanager
def local_server(settings: MlflowSettings) -> Iterator[subprocess.Popen[bytes] | None]:
    """Start it, unless something listens there already. The block does not wait until it is up; traces do."""
    require("mlflow")
    if _listens(port := _port(settings.mlflow_tracking_uri or "")):
        yield None
        return
    if sys.platform == "win32":
        raise ConfigurationError("MLFLOW_AUTO_START needs Linux or macOS. Unset it, and run `mlflow server` yourself.")
    folder = local_folder(settings)
    command = [sys.executable, "-m", f"{__package__}.mlflow_child", "server", "--workers=1"]
    command += [f"--host={_HOST}", f"--port={port}", f"--backend-store-uri={local_uri(settings)}"]
    command += [f"--artifacts-destination={folder / 'artifacts'}"]
    secrets = settings.secrets()
    environment = {name: value for name, value in os.environ.items() if value not in secrets}
    environment |= {"MLFLOW_TRACKING_URI": local_uri(settings), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with open(log := folder / "server.log", "wb") as output, hold_forks():
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )
    with process:
        mlflow_tracing.writing.acquire()
        starting = spawn(lambda: _wait_until_up(process, port, log))
        try:
            yield process
        finally:
            _stop(process)
            starting.result()


def _port(uri: str) -> int:
    with suppress(ValueError):
        url = urlsplit(uri)
        if url.scheme == "http" and url.hostname in (_HOST, "localhost") and url.port and not url.path.strip("/"):
            return url.port
    raise ConfigurationError(f"MLFLOW_AUTO_START needs a MLFLOW_TRACKING_URI such as http://{_HOST}:5001.")


def _listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection((_HOST, port), timeout=1):
        return True
    return False


def _wait_until_up(process: subprocess.Popen[bytes], port: int, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    try:
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                warn_once(f"The MLflow server did not come up. Its log is {log}.")
                return
            time.sleep(0.1)
    finally:
        mlflow_tracing.writing.release()


def _stop(process: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        for number in signal.SIGTERM, signal.SIGKILL:  # The second is for children that outlive it.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)

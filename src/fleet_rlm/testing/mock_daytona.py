"""Daytona's real client, bound to an emulator."""

import atexit
import dataclasses
import os
import threading
from typing import TYPE_CHECKING, ClassVar

from daytona import AsyncDaytona, DaytonaConfig

from fleet_rlm.testing.emulator import Emulator

if TYPE_CHECKING:
    from daytona import AsyncDaytonaV2Client

_URL_NAME = "DAYTONA_V2_API_URL"
_lock = threading.Lock()


class MockAsyncDaytona(AsyncDaytona):
    """Patch this in for `AsyncDaytona`. Whatever key and address are set, it talks to one shared emulator.

    Set a dummy `DAYTONA_API_KEY`, and patch `fleet_rlm.integrations.providers.daytona.interpreter.AsyncDaytona`.
    """

    _emulator: ClassVar[Emulator | None] = None

    def __init__(self, config: DaytonaConfig | None = None) -> None:
        key = self.emulator().api_key
        super().__init__(dataclasses.replace(config or DaytonaConfig(), api_key=key, jwt_token=None))

    @staticmethod
    def emulator() -> Emulator:
        """The shared emulator, which starts on first use and stops at exit."""
        with _lock:
            if MockAsyncDaytona._emulator is None:
                MockAsyncDaytona._emulator = Emulator().start()
            return MockAsyncDaytona._emulator

    @property
    def v2(self) -> "AsyncDaytonaV2Client":
        """The SDK's v2 client, pointed at the emulator."""
        if self._v2 is not None:
            return self._v2
        url = self.emulator().url
        # The SDK takes its address from the environment alone, and reads it now.
        with _lock:
            before = os.environ.get(_URL_NAME)
            os.environ[_URL_NAME] = url
            try:
                return super().v2
            finally:
                if before is None:
                    del os.environ[_URL_NAME]
                else:
                    os.environ[_URL_NAME] = before


@atexit.register  # On import, so that it runs after the exit handlers of clients that are made later.
def _stop_emulator() -> None:
    if MockAsyncDaytona._emulator:
        MockAsyncDaytona._emulator.stop()

"""Fetching what is new in a sandbox's artifacts folder, whichever cell, child or process wrote it."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from fleet_rlm.driver.values import TransferError
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.threads import Turns

MAX_FILES = 1000
_LISTING_BYTES = 64 * 2**20


class Artifacts:
    """A cell's outcome has a stamp of the folder, so a cell that changed nothing there costs no further message."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._latest = "{}", ""
        self._seen: WeakKeyDictionary[object, tuple[str, str]] = WeakKeyDictionary()
        """Each reader's last listing, and its stamp. Runs that overlap must not take files from each other."""
        self._turns = Turns()

    def admit(self, reader: object) -> None:
        """What others have fetched by now is not new to it."""
        self._seen.setdefault(reader, self._latest)

    def fetch(
        self, reader: object, stamp: str | None, keep: Callable[[dict[str, bytes], dict[str, str]], object]
    ) -> None:
        """Give `keep` the new files, and why any were left. With no `stamp`, the folder is looked at in any case."""
        if stamp == self._seen[reader][1]:
            return
        driver, room = self._driver, self._driver.limits.artifact_bytes
        with self._turns:
            wire = driver.job("new_artifacts", seen=self._seen[reader][0], room=room, count=MAX_FILES)
            match driver.transfer.read(str(wire), max_bytes=room + _LISTING_BYTES):
                case str(seen), str(now), dict(files), dict(left) if (
                    len(files) <= MAX_FILES
                    and all(type(content) is bytes for content in files.values())
                    and all(type(text) is str for text in (*files, *left, *left.values()))
                ):
                    keep(files, left)
                    self._seen[reader] = self._latest = seen, now
                case _:
                    raise TransferError("The list of files is malformed.")

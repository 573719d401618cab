"""The tests of the model and the sandbox that failed, for as long as that says something about the settings."""

from collections.abc import Callable

from fleet_rlm.config.concern import Concern
from fleet_rlm.errors import ConfigurationError


class Trials:
    """Of one process. `begin` and `failures` read the settings, so they block."""

    def __init__(self) -> None:
        self._last: dict[type[Concern], tuple[Concern | None, str | None]] = {}

    def begin(self, concern: type[Concern]) -> Callable[[str | None], None]:
        """A test of these settings begins. Call the result with why it failed, or with `None`."""
        tested = _current(concern)
        return lambda failure: self._last.update({concern: (tested, failure)})

    def failures(self) -> list[str]:
        """Why each last test failed, unless its settings have changed since."""
        last = list(self._last.items())
        return [failure for concern, (tested, failure) in last if failure and tested and tested == _current(concern)]


def _current(concern: type[Concern]) -> Concern | None:
    try:
        return concern.load()
    except ConfigurationError:  # The status has a finding for that.
        return None

"""How long each phase of a sandbox's life took, and in which one it failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Phases:
    """`timings_ms` has the time of each phase, and `failed` names the first that raised."""

    def __init__(self) -> None:
        self.timings_ms: dict[str, float] = {}
        self.failed: str | None = None

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Time the block, and add that to this phase."""
        started = perf_counter()
        try:
            yield
        except BaseException:
            self.failed = self.failed or name
            raise
        finally:
            self.timings_ms[name] = round(self.timings_ms.get(name, 0) + (perf_counter() - started) * 1000, 2)

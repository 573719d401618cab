"""A process gives up the host, one layer after another, and proves each layer before any user code runs."""

import _socket
import contextlib
import resource
import sys

from . import landlock, seccomp
from .plan import Plan


class Confinement:
    """Confines the calling process, which must have one thread and no privileges."""

    def __init__(self, plan: Plan) -> None:
        self.layers: list[str] = []
        self.problems: list[str] = []
        self.listener: int | None = None
        _limit_resources(plan)
        if sys.platform == "linux":
            self._confine_linux(plan)
        else:
            self._confine_macos(plan)

    def _confine_linux(self, plan: Plan) -> None:
        abi = landlock.abi()
        # The filter comes first, because building it reads a file that Landlock hides.
        try:
            self.listener = seccomp.install(abi)
            _prove_no_network()
            self.layers.append("seccomp")
        except OSError as error:
            self.problems.append(f"seccomp: {error}")
        try:
            landlock.restrict(plan, abi)
            _prove_no_files(plan.canary)
            self.layers.insert(0, "landlock")
        except OSError as error:
            self.problems.append(f"Landlock: {error}")

    def _confine_macos(self, plan: Plan) -> None:
        from . import seatbelt

        try:
            seatbelt.restrict(plan)
            _prove_no_files(plan.canary)
            _prove_no_network()
            self.layers.append("seatbelt")
        except OSError as error:
            self.problems.append(f"Seatbelt: {error}")


def _limit_resources(plan: Plan) -> None:
    # Not RLIMIT_AS: numpy and threads reserve far more address space than they use.
    limits = {resource.RLIMIT_FSIZE: plan.file_size_bytes, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = plan.memory_bytes
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
            score.write(b"1000")  # when the machine runs out of memory, the sandbox goes before the host
    for kind, wanted in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        limit = min(wanted, sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling)
        resource.setrlimit(kind, (limit, limit))


def _prove_no_files(canary: str) -> None:
    for mode in ("rb", "ab"):
        with contextlib.suppress(PermissionError), open(canary, mode):
            raise OSError(f"the canary {canary} is within reach")


def _prove_no_network() -> None:
    with contextlib.suppress(PermissionError), contextlib.closing(_socket.socket()) as probe:
        probe.bind(("127.0.0.1", 0))
        raise OSError("a socket can be opened")

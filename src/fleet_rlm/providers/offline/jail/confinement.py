"""A process gives up the host, one layer after another, and proves each layer before any user code runs."""

import _socket
import contextlib
import resource
import sys

from . import landlock, seccomp
from .canary import Canary, prove_no_socket
from .plan import Plan


class Confinement:
    """Confines the calling process, which must have one thread and no privileges."""

    def __init__(self, plan: Plan, canary: Canary, hosts_canary: Canary) -> None:
        """With namespaces, `canary` is inside them."""
        self._canary = canary
        self.layers: list[str] = []
        self.problems: list[str] = []
        self.listener: int | None = None
        _limit_resources(plan)
        if sys.platform == "linux":
            self._confine_linux(plan)
            if plan.namespaces:
                self._prove_namespaces(hosts_canary)
        else:
            self._confine_macos(plan)

    def _confine_linux(self, plan: Plan) -> None:
        abi = landlock.abi()
        # The filter comes first, because building it reads a file that Landlock hides.
        try:
            self.listener = seccomp.install(abi, own_machine=plan.namespaces)
            prove_no_socket(_socket.AF_NETLINK if plan.namespaces else _socket.AF_INET)
            self.layers.append("seccomp")
        except OSError as error:
            self.problems.append(f"seccomp: {error}")
        try:
            landlock.restrict(plan, abi)
            self._canary.prove_no_files()
            self.layers.insert(0, "landlock")
        except OSError as error:
            self.problems.append(f"Landlock: {error}")

    def _prove_namespaces(self, hosts_canary: Canary) -> None:
        try:
            hosts_canary.prove_elsewhere()
            self.layers.insert(0, "namespaces")
        except OSError as error:
            self.problems.append(str(error))

    def _confine_macos(self, plan: Plan) -> None:
        from . import seatbelt

        try:
            seatbelt.restrict(plan)
            self._canary.prove_no_files()
            prove_no_socket(_socket.AF_INET)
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

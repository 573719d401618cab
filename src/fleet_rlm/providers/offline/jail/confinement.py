"""A process gives up the host, one layer after another, and proves each layer before any user code runs."""

import _socket
import contextlib
import resource
import sys
from collections.abc import Iterator

from . import landlock, seccomp
from .canary import Canary, prove_no_socket
from .plan import Plan


class Confinement:
    """Confines the calling process, which must have one thread and no privileges."""

    def __init__(self, plan: Plan, canary: Canary, hosts_canary: Canary) -> None:
        """With namespaces, `canary` is inside them."""
        self.layers: list[str] = []
        self.problems: list[str] = []
        self.listener: int | None = None
        _limit_resources(plan)
        if sys.platform == "linux":
            self._confine_linux(plan, canary, hosts_canary)
        else:
            self._confine_macos(plan, canary)

    def _confine_linux(self, plan: Plan, canary: Canary, hosts_canary: Canary) -> None:
        abi = landlock.abi()
        # The filter comes first, because building it reads a file that Landlock hides.
        with self._layer("seccomp", "seccomp: "):
            self.listener = seccomp.install(abi, own_machine=plan.namespaces)
            prove_no_socket(_socket.AF_NETLINK if plan.namespaces else _socket.AF_INET)
        with self._layer("landlock", "Landlock: "):
            landlock.restrict(plan, abi)
            canary.prove_no_files()
        if plan.namespaces:
            with self._layer("namespaces", ""):
                hosts_canary.prove_elsewhere()

    def _confine_macos(self, plan: Plan, canary: Canary) -> None:
        from . import seatbelt

        with self._layer("seatbelt", "Seatbelt: "):
            seatbelt.restrict(plan)
            canary.prove_no_files()
            prove_no_socket(_socket.AF_INET)

    @contextlib.contextmanager
    def _layer(self, name: str, problem_prefix: str) -> Iterator[None]:
        """The layer counts only if the block, which proves it, runs to its end."""
        try:
            yield
            self.layers.insert(0, name)
        except OSError as error:
            self.problems.append(f"{problem_prefix}{error}")


def _limit_resources(plan: Plan) -> None:
    set_limit(resource.RLIMIT_FSIZE, plan.file_size_bytes)
    set_limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
            score.write(b"1000")  # when the machine runs out of memory, the sandbox goes before the host
        # Not RLIMIT_AS: numpy and threads reserve far more address space than they use.
        set_limit(resource.RLIMIT_DATA, plan.memory_bytes)


def set_limit(kind: int, wanted: int) -> None:
    """For good, and no higher than the host's own."""
    ceiling = resource.getrlimit(kind)[1]
    limit = min(wanted, sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling)
    resource.setrlimit(kind, (limit, limit))

"""Things of the host's that the warden puts out, and that a sandbox must fail to reach before any user code runs."""

import _socket
import contextlib
import os


class Canary:
    def __init__(self, path: str) -> None:
        self._path = path
        self._listeners: list[_socket.socket] = []
        self._addresses: list[tuple[int, str | tuple[str, int]]] = []
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))

    def listen(self) -> None:
        """Also on loopback, and on a Unix socket of each kind."""
        folder, name = os.path.split(self._path)
        os.chdir(folder)  # A socket's path has room for only 107 bytes.
        places = (_socket.AF_INET, ("127.0.0.1", 0)), (_socket.AF_UNIX, f"\0{name}"), (_socket.AF_UNIX, f"{name}.sock")
        for family, address in places:
            self._listeners.append(listener := _socket.socket(family))
            listener.bind(address)
            listener.listen()
            self._addresses.append((family, listener.getsockname()))
        self._addresses[-1] = (_socket.AF_UNIX, f"{self._path}.sock")
        os.chdir("/")

    def let_go(self) -> None:
        for listener in self._listeners:
            listener.close()

    def remove(self) -> None:
        self.let_go()
        for path in self._path, f"{self._path}.sock":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def prove_no_files(self) -> None:
        for mode in ("rb", "ab"):
            with contextlib.suppress(PermissionError), open(self._path, mode):
                raise OSError(f"the canary {self._path} is within reach")

    def prove_elsewhere(self) -> None:
        """For a sandbox with namespaces, in which it is process 2."""
        with contextlib.suppress(FileNotFoundError):
            self.prove_no_files()
        if {name for name in os.listdir("/proc") if name.isdigit()} != {"1", "2"} or os.getpid() != 2:
            raise OSError("the host's processes are in sight")
        for family, address in self._addresses:
            with contextlib.closing(_socket.socket(family)) as probe:
                fits = isinstance(address, tuple) or len(os.fsencode(address)) < 108
                if fits and probe.connect_ex(address) == 0:
                    raise OSError(f"the host's socket {address!r} is within reach")


def prove_no_socket(family: int) -> None:
    with contextlib.suppress(PermissionError), contextlib.closing(_socket.socket(family, _socket.SOCK_DGRAM)) as probe:
        if family == _socket.AF_INET:
            probe.bind(("127.0.0.1", 0))  # Seatbelt refuses only this.
        raise OSError("a socket can be opened")

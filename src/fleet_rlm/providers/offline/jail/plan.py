"""What the host tells the warden."""

STOP_FIFO = "stop"


class Plan:
    """Not a dataclass, because importing `dataclasses` would double the time that a sandbox takes to start."""

    namespaces: bool
    as_root: bool
    argv: list[str] | None
    """`None` runs the driver."""
    env: dict[str, str]
    cwd: str
    readable: list[str]
    listable: list[str]
    by_name: list[str]
    """Paths that lead to readable ones through links."""
    writable: list[str]
    """The first is its folder."""
    site_packages: list[str]
    executable: str
    python_link: str | None
    """Where to link `python`, if the host's own goes by another name."""
    memory_bytes: int
    file_size_bytes: int
    processes: int
    allow_unconfined: bool
    canary: str
    host_pid: int
    """The warden's parent, which is 0 for the one inside the namespaces."""
    record: str | None
    """A folder in which the warden holds `STOP_FIFO` open, and which it removes at the end."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

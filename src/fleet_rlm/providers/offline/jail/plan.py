"""What the host tells the warden."""


class Plan:
    """Not a dataclass, because importing `dataclasses` would double the time that a sandbox takes to start."""

    argv: list[str] | None
    """`None` runs the driver."""
    env: dict[str, str]
    cwd: str
    readable: list[str]
    listable: list[str]
    writable: list[str]
    site_packages: list[str]
    python_link: str | None
    """Where to link `python`, if the host's own goes by another name."""
    memory_bytes: int
    file_size_bytes: int
    allow_unconfined: bool
    canary: str
    host_pid: int
    stop_fifo: str | None
    remove: list[str]

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

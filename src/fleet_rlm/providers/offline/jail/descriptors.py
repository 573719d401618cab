"""Bare descriptors in a `with`, for the folders and paths that `open` does not take."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_folder(name: str | os.PathLike[str], parent: int | None = None) -> contextlib.AbstractContextManager[int]:
    """Refuses a link."""
    return closing(os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))

"""Offline, Python starts with `-I -S`, so that no package runs unconfined. This makes it an ordinary Python again."""

from __future__ import annotations

import os
import sys

from .folders import INSTALLED
from .imports import when_imported
from .plain_tier import adapt_if_plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# `pickle` and `copy` look for Jython's `org`. setuptools replaces `distutils` through a `.pth` file.
_NO_PACKAGES = sys.stdlib_module_names - {"distutils"} | {"org"}


def finish_start() -> None:
    if not sys.flags.no_site:
        return
    environment = os.path.dirname(os.path.dirname(sys.executable))
    if os.path.exists(f"{environment}/pyvenv.cfg"):
        sys.prefix = sys.exec_prefix = environment
    sys.meta_path.insert(0, _PthReader([entry for entry in sys.path if os.path.basename(entry) in INSTALLED]))
    when_imported("subprocess", _start_children_plainly)
    adapt_if_plain()


def _start_children_plainly(subprocess: Any) -> None:
    """`multiprocessing` and joblib hand our flags on, and with those a child finds no package."""
    flags = subprocess._args_from_interpreter_flags
    subprocess._args_from_interpreter_flags = lambda: [flag for flag in flags() if flag not in ("-I", "-S")]


class _PthReader:
    """Reads `.pth` files when the first package is imported: they hold code, which may be slow, print or hang."""

    def __init__(self, folders: list[str]) -> None:
        self._unread = folders

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if path or not self._unread or name in _NO_PACKAGES:
            return None
        import site
        from importlib.util import find_spec

        folders, self._unread = self._unread, []
        for folder in folders:
            site.addsitedir(folder)
        return find_spec(name)  # A finder that they have added is not asked by the import under way.

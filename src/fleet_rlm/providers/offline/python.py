"""Where the parts of a Python lie: the host's own, or a snapshot's."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple


class Python(NamedTuple):
    """The paths that a sandbox needs of a Python."""

    executable: str
    prefix: str
    base_prefix: str
    base_exec_prefix: str
    stdlib: str
    site_packages: tuple[str, ...]


def host_python() -> Python:
    """The one that runs this program, with the packages that are on its path now."""
    return _host_python(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _host_python(path: tuple[str, ...]) -> Python:
    packages = tuple(os.path.realpath(entry) for entry in path if is_site_packages(entry))
    stdlib = os.path.realpath(sysconfig.get_path("stdlib"))
    return Python(sys.executable, sys.prefix, sys.base_prefix, sys.base_exec_prefix, stdlib, packages)


def python_in(environment: Path) -> Python:
    """That of a virtual environment which the host's Python has made."""
    prefix = os.path.realpath(environment)
    paths = sysconfig.get_paths("venv", {"base": prefix, "platbase": prefix})
    packages = tuple({os.path.realpath(paths[kind]) for kind in ("purelib", "platlib")})
    return host_python()._replace(executable=f"{prefix}/bin/python", prefix=prefix, site_packages=packages)


def is_site_packages(path: str) -> bool:
    """Whether this is a folder of installed packages, going by its name."""
    return os.path.basename(path.rstrip("/")) in ("site-packages", "dist-packages")

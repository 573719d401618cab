"""An existing environment, for `SandboxSpec(python=...)`. It may have come with a cloned repo, so it is never run here.

Its links and its `pyvenv.cfg` choose only which installed Python it rests on. Of that, the sandbox gets the program,
the standard library and the shared libraries, each only where no link leads to it.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.hosts import absolute

_OLDEST_MINOR = 10
_INTERPRETER = re.compile(r"python[\d.]*t?")
_STDLIB = re.compile(r"python(\d)\.(\d+)t?")
# Never the whole folder: `python -m venv .` shares it with a project, and conda keeps tokens there.
_PARTS = ("bin", "lib", "lib64")
_PARTS_IF_DEDICATED = ("pyvenv.cfg", "include", "libexec", "share", "ssl")
_SHARED_LIBRARIES = ("lib*/lib*.so*", "lib/lib*.dylib", "Python", "Resources")


class Environment(NamedTuple):
    """A Python that may be started only once confined."""

    executable: str
    stdlib: str
    site_packages: tuple[str, ...]
    readable: tuple[str, ...]
    by_name: tuple[str, ...]
    """Links that lead to what is readable."""
    hidden: tuple[str, ...]
    """The packages of the Python that a venv rests on."""


def environment_at(given: str) -> Environment:
    """From its folder or its interpreter. Raises `ConfigurationError` for anything else."""
    try:
        return _read(Path(absolute(given)))
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"The Python environment {given} cannot be used: {error}.") from None


def _read(path: Path) -> Environment:
    prefix, executable = _locate(path)
    is_venv = (prefix / "pyvenv.cfg").is_file()
    program = _real(executable)
    if not (is_venv or program == executable or program.parent == prefix / "bin"):
        raise ValueError(f"it has no pyvenv.cfg, and its interpreter is a link to {program}. Name that, if you mean it")
    home = _home(prefix) if is_venv and program.is_relative_to(prefix) else program.parent  # made with --copies
    base = _real(home).parent
    stdlib = _stdlib(base, program, prefix)
    if program.parent.name != "bin" or not _INTERPRETER.fullmatch(program.name) or not stdlib:
        raise ValueError(f"{program} is not the interpreter of an installed Python")
    if (version := tuple(map(int, re.findall(r"\d+", stdlib.name)))) < (3, _OLDEST_MINOR):
        raise ValueError(f"it is Python {version[0]}.{version[1]}, and the sandbox needs 3.{_OLDEST_MINOR} or later")

    is_dedicated = is_venv or (prefix / "conda-meta").is_dir()
    named = [prefix / part for part in (*_PARTS, *(_PARTS_IF_DEDICATED if is_dedicated else ()))]
    if base != prefix:
        named += [program, stdlib, *(found for pattern in _SHARED_LIBRARIES for found in base.glob(pattern))]
    else:
        named += [prefix / "Python", prefix / "Resources"]  # a macOS framework
    readable = _unlinked(named)
    links = [str(link) for link in named if link.is_symlink() and str(_real(link)) in readable]
    return Environment(
        executable=str(executable),
        stdlib=str(stdlib),
        site_packages=_unlinked(prefix.glob("lib*/python*/*-packages")),
        readable=readable,
        by_name=(str(executable), str(home), *links),
        hidden=_unlinked(stdlib.glob("*-packages")) if base != prefix else (),
    )


def _locate(path: Path) -> tuple[Path, Path]:
    """The environment's real folder, and the interpreter under the name that it has there."""
    if not path.exists():
        raise ValueError("there is no such file or folder")
    prefix = _real(path if path.is_dir() else path.parent.parent)
    names = ["bin/python", "bin/python3"] if path.is_dir() else [f"{path.parent.name}/{path.name}"]
    for name in names:
        if (prefix / name).is_file():
            return prefix, prefix / name
    raise ValueError("it has no bin/python that leads to a file")


def _home(venv: Path) -> Path:
    with open(venv / "pyvenv.cfg", errors="replace") as settings:
        found = re.search(r"^home *= *(/.*\S)", settings.read(2**16), re.MULTILINE)
    if not found:
        raise ValueError("its pyvenv.cfg names no home")
    return Path(found[1])


def _stdlib(base: Path, program: Path, prefix: Path) -> Path | None:
    """A base such as /usr may have several."""
    folders = [Path(file).parent for file in _unlinked(base.glob("lib*/python*/os.py"))]
    return max(
        (folder for folder in folders if _STDLIB.fullmatch(folder.name)),
        key=lambda folder: (folder.name == program.name, (prefix / "lib" / folder.name).exists()),
        default=None,
    )


def _unlinked(paths: Iterable[Path]) -> tuple[str, ...]:
    return tuple(str(path) for path in paths if path.exists() and _real(path) == path)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))

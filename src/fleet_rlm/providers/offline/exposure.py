"""What an offline sandbox gets of the host: the files that it may read, and its environment."""

import functools
import mimetypes
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from fleet_rlm import driver
from fleet_rlm.providers.offline.environments import Environment
from fleet_rlm.providers.offline.python import Python, host_python, is_site_packages

DRIVER = os.path.dirname(os.path.realpath(driver.__file__))

# Not all of /usr, where containers often keep the application, and nothing of /etc that can hold a secret.
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include")
_SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("", "/usr", "/usr/local", "/opt/homebrew") for name in _PROGRAM_FOLDERS),
    *("/nix/store", "/opt/homebrew/Cellar", "/usr/local/Cellar", "/System/Library", "/private/var/db/timezone"),
    *("/Library/Developer/CommandLineTools", "/var/cache/fontconfig", "/dev/random", "/dev/urandom"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/timezone", "/etc/os-release", "/etc/debian_version"),
    *("/etc/protocols", "/etc/services"),
    *("/etc/locale.alias", "/etc/fonts", "/etc/magic", "/etc/matplotlibrc", "/etc/ssl/certs", "/etc/ssl/openssl.cnf"),
    *map(str, mimetypes.knownfiles),  # it fails on one that exists and cannot be read
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg", "/proc/uptime", "/proc/filesystems"),
    *("/sys/devices/system/cpu", "/sys/fs/cgroup/cpu.max"),
    *("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def readable_paths(python: Python | Environment, hidden: Iterable[Path]) -> tuple[list[str], list[str]]:
    """The paths that may be read, and the folders that may only be listed."""
    readable, listable = _expose(python, (os.getcwd(), *sys.path), tuple(hidden))
    return [*readable, *python.site_packages, DRIVER], [*listable, "/proc"]


@functools.lru_cache(maxsize=8)
def _expose(
    python: Python | Environment, host_folders: tuple[str, ...], hidden: tuple[Path, ...]
) -> tuple[list[str], list[str]]:
    installation, others = (python.readable, python.hidden) if isinstance(python, Environment) else (_parts(python), ())
    # The host's own folders stay private even where they lie inside a system folder.
    private = {*map(os.path.realpath, hidden), *others} | {
        folder
        for folder in _existing(host_folders)
        if folder not in python.site_packages
        and (is_site_packages(folder) or not Path(folder).is_relative_to(host_python().stdlib))
    }
    readable: list[str] = []
    listable: list[str] = []
    pending = _existing([*_SYSTEM, f"/etc/{os.path.basename(python.stdlib)}", *installation])
    while pending:
        path = pending.pop()
        if any(folder.startswith(f"{path}/") for folder in private):
            # A grant covers all that is beneath it, so the neighbours are granted one by one.
            listable.append(path)
            with os.scandir(path) as entries:
                pending += [entry.path for entry in entries if not entry.is_symlink() and entry.path not in private]
        else:
            readable.append(path)
    return readable, listable


def _parts(python: Python) -> tuple[str, ...]:
    bases = (python.base_prefix, python.base_exec_prefix)
    return (
        python.executable,
        python.stdlib,
        *(f"{prefix}/{name}" for prefix in bases for name in ("bin", "lib", "lib64", "include")),
        *(f"{python.base_prefix}/{name}" for name in ("Python", "Resources")),  # a macOS framework
        *(f"{python.prefix}/{name}" for name in ("bin", "pyvenv.cfg")),
    )


def paths_by_name(python: Python | Environment) -> list[str]:
    """The names under which readable files are looked for, with each link on the way from there."""
    if isinstance(python, Environment):
        return _with_links((*python.by_name, "/etc/alternatives"))
    return _with_links((python.executable, python.prefix, python.base_prefix, "/etc/alternatives"))


@functools.lru_cache(maxsize=8)
def _with_links(names: tuple[str, ...]) -> list[str]:
    found = list(dict.fromkeys(filter(os.path.exists, [*_SYSTEM, *names])))
    for name in found:
        link = next((step for step in (*reversed(Path(name).parents), Path(name)) if step.is_symlink()), None)
        if link:
            target = os.path.normpath(link.parent / link.readlink() / Path(name).relative_to(link))
            if target not in found and os.path.exists(target):  # With "..", links can lead round in a circle.
                found.append(target)
    return found


def _existing(paths: Iterable[str]) -> list[str]:
    return list({os.path.realpath(path) for path in paths if os.path.exists(path)})


def python_link(python: Python | Environment, folder: str) -> str | None:
    """Where the sandbox needs a link to make `python` its own, as a system may have only `python3`."""
    beside = Path(python.executable).with_name("python")
    return None if beside.exists() and beside.samefile(python.executable) else f"{folder}/bin/python"


def startup_environment() -> dict[str, str]:
    """All that Python needs to start. Some builds find their own library only through LD_LIBRARY_PATH."""
    libraries = os.environ.get("LD_LIBRARY_PATH")
    return {"LANG": "C.UTF-8"} | ({"LD_LIBRARY_PATH": libraries} if libraries else {})


def clean_environment(python: Python | Environment, folder: str, temporary: str) -> dict[str, str]:
    """The environment of a sandbox in this folder, with none of the host's secrets."""
    return {
        **startup_environment(),
        "PATH": f"{folder}/bin:{os.path.dirname(python.executable)}:/usr/local/bin:/usr/bin:/bin",
        "HOME": f"{folder}/home",
        **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), temporary),
        **dict.fromkeys(("USER", "LOGNAME"), "sandbox"),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "MPLBACKEND": "agg",
    }

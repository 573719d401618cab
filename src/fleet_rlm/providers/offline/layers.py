"""Adding packages to a Python, in an environment of their own that comes before it on the path."""

import json
import os
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fleet_rlm.providers.offline.python import Python


def fingerprint(base: Python) -> str:
    """Changes when a package of the base does, as what was chosen to fit it may then no longer."""
    folders = {path: sorted(map(str, Path(path).glob("*.dist-info"))) for path in base.site_packages}
    return json.dumps([base.stdlib, folders])


def beyond(base: Python, packages: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The packages that the base lacks, and pins that hold what they need to the base's versions."""
    versions = {
        canonicalize_name(found.name): found.version
        for found in metadata.distributions(path=[*reversed(base.site_packages)])
        if found.name and not _is_editable(found)
    }
    missing, met = [], []
    for package in packages:
        with suppress(ValueError):  # A URL, or a marker that makes no sense, is for the installer to judge.
            wanted = Requirement(package)
            name = canonicalize_name(wanted.name)
            if wanted.marker and not wanted.marker.evaluate():
                continue
            if wanted.url or name not in versions or not wanted.specifier.contains(versions[name], prereleases=True):
                versions.pop(name, None)
            elif not wanted.extras:
                met.append(package)  # It still binds, should another requirement replace the base's version.
                continue
        missing.append(package)
    return missing, [*met, *(f"{name}=={version}" for name, version in versions.items())]


def _is_editable(found: metadata.Distribution) -> bool:
    """Its code is elsewhere, where no sandbox can read it."""
    return bool(json.loads(found.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"))


def link(layer: Python, base: Python) -> Python:
    """Give the layer the base's packages and commands."""
    Path(layer.site_packages[0], "fleet-rlm-base.pth").write_text("".join(f"{path}\n" for path in base.site_packages))
    commands = Path(base.executable).parent
    for command in commands.iterdir() if base.prefix != base.base_prefix else ():
        target = Path(layer.executable).with_name(command.name)
        if os.path.lexists(target) or command.is_symlink() or not command.is_file():
            continue
        content = command.read_bytes()
        if content.startswith(b"#!"):
            content = content.replace(os.fsencode(commands / "python"), os.fsencode(target.with_name("python")), 1)
        else:
            with suppress(OSError):  # A program may be large, so it is copied only to another disk.
                target.hardlink_to(command)
                continue
        target.write_bytes(content)
        target.chmod(command.stat().st_mode)
    return layer._replace(site_packages=(*layer.site_packages, *base.site_packages))

"""Reading requirements. Those in a project's metadata are not trusted: a model may have written them."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fleet_rlm.errors import ImageError

_EXTRA = re.compile(r'extra == "([^"]*)"')
_ARCHIVES = (".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".tlz", ".lz", ".lzma", ".zst")


def split_extras(package: str) -> tuple[Path, set[str]]:
    """The path and the extras of `/project[test,docs]`."""
    if os.path.exists(package) or not (parts := re.fullmatch(r"(.*)\[([\w., -]*)\]", package)):
        return Path(package), set()
    return Path(parts[1]), set(parts[2].replace(",", " ").split())


def name_of(requirement: str) -> str | None:
    """None for a bare URL."""
    try:
        return canonicalize_name(Requirement(requirement).name)
    except InvalidRequirement:
        return None


def parse(lines: Iterable[str], source: object) -> Iterator[Requirement]:
    for line in lines:
        try:
            if not line.isprintable():
                raise InvalidRequirement
            yield Requirement(line)
        except InvalidRequirement:
            raise ImageError(f"{source} needs {line!r:.200}, which is not a requirement such as numpy>=2.") from None


def for_extras(requirements: Iterable[Requirement], extra: str) -> Iterator[Requirement]:
    """Those of one extra, or of none for "". The rest of a marker is for the sandbox's Python to judge."""

    def decide(found: re.Match[str]) -> str:
        return f'python_version {">" if canonicalize_name(found[1]) == canonicalize_name(extra) else "<"} "0"'

    for requirement in requirements:
        extras = _EXTRA.findall(str(requirement.marker)) or [""]
        if canonicalize_name(extra) in map(canonicalize_name, extras):
            if extra:
                marker = str(requirement.marker)
                requirement.marker = None if _EXTRA.fullmatch(marker) else Marker(_EXTRA.sub(decide, marker))
            yield requirement


def from_an_index(requirement: Requirement, source: object) -> str:
    """Refuse one that is not a plain name. Installers take a name that ends like an archive's for a file."""
    if requirement.url or requirement.name.lower().endswith(_ARCHIVES):
        raise ImageError(
            f"{source} needs {str(requirement)!r:.200}, but what a project needs is only ever fetched by name, as a "
            "wheel. If you trust it, put a copy on this machine and add its path to packages."
        )
    return str(requirement)

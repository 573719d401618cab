"""Building a Dockerfile of `FROM` and `RUN pip install`. No index is asked: only the host's packages can be had."""

import json
import re
import shlex
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from fleet_rlm.testing.emulator.refusal import Refusal

_PIP_INSTALL = re.compile(r"(python3? -m )?pip3? install ")


class BuildFailed(Exception):
    """A step of a build ended in an error."""


def parse(dockerfile: str) -> tuple[str, list[str]]:
    """The base image and the requirements."""
    first, *steps = dockerfile.strip().splitlines() or [""]
    if not first.startswith("FROM "):
        raise Refusal("BAD_REQUEST", "a Dockerfile starts with FROM")
    requirements = []
    for step in filter(None, steps):
        instruction, _, command = step.partition(" ")
        if instruction in ("ENTRYPOINT", "CMD"):
            continue
        words = json.loads(command) if command.startswith("[") else shlex.split(command)
        if instruction != "RUN" or not _PIP_INSTALL.match(" ".join(words)):
            raise Refusal("NOT_IMPLEMENTED", f"the emulator cannot build the step {step}")
        words = words[words.index("install") + 1 :]
        end = words.index("--") if "--" in words else len(words)
        requirements += [word for word in words[:end] if not word.startswith("-")] + words[end + 1 :]
    return first.removeprefix("FROM "), requirements


def install(requirements: list[str]) -> Iterator[str]:
    """What pip would print, colours included."""
    for requirement in requirements:
        yield f"Collecting {requirement}"
        if not _host_has(requirement):
            yield f"\x1b[91mERROR: No matching distribution found for {requirement}\x1b[0m"
            raise BuildFailed("pip install did not complete successfully: exit code: 1")
    if requirements:
        yield f"Successfully installed {' '.join(requirements)}"


def _host_has(requirement: str) -> bool:
    try:
        wanted = Requirement(requirement)
        if wanted.marker and not wanted.marker.evaluate():
            return True
        return not wanted.url and wanted.specifier.contains(metadata.version(wanted.name), prereleases=True)
    except (InvalidRequirement, metadata.PackageNotFoundError):
        return False

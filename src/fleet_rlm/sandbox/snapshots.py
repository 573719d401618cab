"""A snapshot is a named, ready-made Python with packages, from which sandboxes start."""

import functools
import hashlib
import json
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

DEFAULT_BASE_IMAGE = "python:3.12"


@dataclass(frozen=True)
class SnapshotInfo:
    """A snapshot's name and state. Sandboxes start only from one that is `ready`."""

    name: str
    state: Literal["ready", "building", "inactive", "failed"]


@dataclass(frozen=True)
class SnapshotRecipe:
    """What to build, and under which name."""

    name: str
    packages: tuple[str, ...]
    base_image: str | None = None
    """None is the provider's own: `DEFAULT_BASE_IMAGE` on Daytona, and this machine's Python offline."""
    wheels_only: bool = False
    """Offline: the user did not choose the packages, so nothing of them may run on this machine."""
    layered: bool = False
    """Offline: add to what a sandbox has by default."""


def content_name(packages: tuple[str, ...], base_image: str | None) -> str:
    """A name that is the same wherever the content is."""
    content = json.dumps([sorted(packages), base_image])
    return f"fleet-rlm-{hashlib.sha256(content.encode()).hexdigest()[:16]}"


@functools.cache
def default_recipe() -> SnapshotRecipe:
    """Used when a spec names no image or snapshot, if it has been built."""
    packages = (f"dspy=={version('dspy')}", "matplotlib", "numpy", "pandas")
    return SnapshotRecipe(content_name(packages, None), packages)


def without_colours(text: str) -> str:
    """A line of a build's log as plain text."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)

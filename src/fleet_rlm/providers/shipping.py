"""Packs the driver for the bootstrap."""

import base64
import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fleet_rlm import driver
from fleet_rlm.errors import ImageError


class Shipment(NamedTuple):
    """The bootstrap's command, and the line that it reads."""

    argv: list[str]
    stdin: bytes


def pack(sources: Mapping[str, str]) -> Shipment:
    """A shipment of these files, by their paths in the package."""
    line = base64.b64encode(zlib.compress(json.dumps(sources).encode()))
    bootstrap = Path(__file__).with_name("bootstrap.py").read_text("utf-8")
    return Shipment(["python3", "-c", bootstrap, str(len(line))], line + b"\n")


@functools.cache
def packed_driver() -> Shipment:
    """The shipment of `fleet_rlm.driver`."""
    folder = Path(driver.__file__).parent
    return pack({path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))})


class NoAnswer(ImageError):
    """The machine may only have been slow, so this is no reason to give up on its image."""


def unusable_python(problem: str, kind: type[ImageError] = ImageError) -> ImageError:
    """The error for an image that cannot run the driver."""
    return kind(f"The sandbox's image needs Python 3.10 or newer as `python3` on its PATH, but {problem}")

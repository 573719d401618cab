"""Packs the driver for the bootstrap."""

import base64
import functools
import json
import zlib
from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

from fleet_rlm.errors import ImageError


class Shipment(NamedTuple):
    argv: list[str]
    stdin: bytes


def pack(sources: Mapping[str, str]) -> Shipment:
    line = base64.b64encode(zlib.compress(json.dumps(sources).encode()))
    bootstrap = files("fleet_rlm.integrations.providers.daytona").joinpath("bootstrap.py").read_text("utf-8")
    return Shipment(["python3", "-c", bootstrap, str(len(line))], line + b"\n")


@functools.cache
def packed_driver() -> Shipment:
    modules = (file for file in files("fleet_rlm.driver").iterdir() if file.name.endswith(".py"))
    return pack({module.name: module.read_text("utf-8") for module in modules})


class NoAnswer(ImageError):
    """The machine may only have been slow, so this is no reason to give up on its image."""


def unusable_python(problem: str, kind: type[ImageError] = ImageError) -> ImageError:
    return kind(f"The sandbox's image needs Python 3.10 or newer as `python3` on its PATH, but {problem}")

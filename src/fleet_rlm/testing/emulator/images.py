"""Images. None is downloaded: each says how the host's Python is made to look."""

import asyncio
import itertools
import re
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from fleet_rlm.testing.emulator import builds
from fleet_rlm.testing.emulator.refusal import Refusal

_REFERENCE = re.compile(
    r"(?:[A-Za-z0-9.-]+(?::\d+)?/)?(?:[a-z0-9][a-z0-9._-]*/)*(?P<name>[a-z0-9][a-z0-9._-]*)"
    r"(?::\w[\w.-]*)?(?:@sha256:[0-9a-f]{64})?"
)
_PYTHON = re.compile(r"(?:.*/)?python[\d.]*")
_BUILD_STEP_SECONDS = 0.02


@dataclass
class Image:
    """What a sandbox boots from."""

    name: str | None
    reference: str | None = None
    """Where it, or its base, was pulled from. The platform's own images have none."""
    has_python: bool = True
    has_packages: bool = False
    prelude: str | None = None
    """A shell command that runs before each process."""
    status: str = "ready"
    """Or `building` or `failed`."""
    error: str | None = None
    log: list[str] = field(default_factory=list)
    """The lines of its build."""
    building: asyncio.Task[None] | None = field(default=None, repr=False)
    activated_at: float | None = None
    """When the 0.x API last built, activated or used it."""
    id: str = field(default_factory=lambda: f"img_{secrets.token_hex(8)}")
    number: int = field(default_factory=itertools.count().__next__)
    created_at: float = field(default_factory=time.time)

    async def follow_log(self) -> AsyncIterator[str]:
        """Each line from the first, until the build has ended."""
        sent = 0
        while self.status == "building" or sent < len(self.log):
            if sent < len(self.log):
                yield self.log[sent]
                sent += 1
            else:
                await asyncio.sleep(_BUILD_STEP_SECONDS)

    def command(self, argv: list[str]) -> list[str]:
        """What the host runs in place of `argv`."""
        if not self.has_python and _PYTHON.fullmatch(argv[0]):
            raise Refusal("PROCESS_START_FAILED", f"failed to start {argv[0]}: No such file or directory (os error 2)")
        return ["/bin/sh", "-c", f'{self.prelude}; exec "$@"', "sh", *argv] if self.prelude else argv


class Images:
    """The platform's images, and those that the account has added."""

    def __init__(self, default: str | None) -> None:
        self.default = default
        self.all = [
            Image("default", has_packages=True),
            Image("bare"),
            Image("no-python", has_python=False),
            Image("noisy", prelude="echo warming up"),
            Image("mute", prelude="exec sleep 86400"),
        ]

    def get(self, name_or_id: str) -> Image:
        """An image in any state."""
        for image in reversed(self.all):  # A project's image hides the platform's of the same name.
            if name_or_id in (image.name, image.id):
                return image
        raise Refusal("IMAGE_NOT_FOUND", f"image {name_or_id} not found")

    def bootable(self, name_or_id: str | None) -> Image:
        """That image or the default, if it is ready."""
        if (wanted := name_or_id or self.default) is None:
            raise Refusal("DEFAULT_IMAGE_NOT_CONFIGURED", "no image was given, and there is no default image")
        image = self.get(wanted)
        if image.status == "failed":
            raise Refusal("IMAGE_BUILD_FAILED", f"image {wanted} failed to build: {image.error}")
        if image.status == "building":
            raise Refusal("IMAGE_NOT_READY", f"image {wanted} is still building")
        return image

    def pull(self, reference: str, name: str | None) -> Image:
        """Add an image at once. One with `missing` in its reference has failed."""
        parts = _REFERENCE.fullmatch(reference)
        if not parts:
            raise Refusal("BAD_REQUEST", f"invalid image reference: {reference}")
        if name and any(image.name == name and image.reference for image in self.all):
            raise Refusal("IMAGE_NAME_TAKEN", f"an image named {name} already exists")
        image = Image(name, reference, has_python=parts["name"] == "python")
        if "missing" in reference:
            image.status, image.error = "failed", f"failed to pull {reference}: manifest unknown"
        self.all.append(image)
        return image

    def build(self, dockerfile: str, name: str | None) -> Image:
        """Start a build. One from a base with `endless` in its name never ends."""
        base, requirements = builds.parse(dockerfile)
        image = self.pull(base, name)
        if image.status == "ready":
            image.status, image.has_packages = "building", bool(requirements)
            image.building = asyncio.create_task(_build(image, base, requirements))
        return image

    def delete(self, image: Image) -> None:
        """Remove one of the account's images, and stop its build."""
        if not image.reference:
            raise Refusal("FORBIDDEN", f"{image.id} is a platform image")
        self.all.remove(image)
        if image.building:
            image.building.cancel()
            image.status, image.error = "failed", "the image was deleted"


async def _build(image: Image, base: str, requirements: list[str]) -> None:
    image.log.append(f"FROM {base}")
    if "endless" in base:
        return
    try:
        await asyncio.sleep(_BUILD_STEP_SECONDS)
        if requirements and not image.has_python:
            raise builds.BuildFailed('exec: "python3": executable file not found in $PATH')
        for line in builds.install(requirements):
            image.log.append(line)
            await asyncio.sleep(_BUILD_STEP_SECONDS)
    except builds.BuildFailed as error:
        image.status, image.error = "failed", str(error)
    else:
        image.status = "ready"

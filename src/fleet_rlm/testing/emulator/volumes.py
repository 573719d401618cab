"""Volumes: folders of the host that outlive the sandboxes which mount them."""

import itertools
import secrets
import time
from dataclasses import dataclass, field

from fleet_rlm.testing.emulator.disk import Disk
from fleet_rlm.testing.emulator.refusal import Refusal


@dataclass(eq=False)
class Volume:
    """A named disk that sandboxes can mount."""

    name: str
    object_store: bool
    """Whether Python in a sandbox is refused what an object store cannot do."""
    id: str = field(default_factory=lambda: f"vol_{secrets.token_hex(8)}")
    number: int = field(default_factory=itertools.count().__next__)
    created_at: float = field(default_factory=time.time)
    disk: Disk = field(default_factory=Disk, repr=False)


class Volumes:
    """Those of the account."""

    def __init__(self) -> None:
        self.all: list[Volume] = []

    def get(self, name_or_id: str) -> Volume:
        """The volume, or a refusal."""
        for volume in self.all:
            if name_or_id in (volume.name, volume.id):
                return volume
        raise Refusal("VOLUME_NOT_FOUND", f"volume {name_or_id} not found")

    def create(self, name: str, *, object_store: bool) -> Volume:
        """An empty volume, if the name is free."""
        if any(volume.name == name for volume in self.all):
            raise Refusal("CONFLICT", f"a volume named {name} already exists")
        self.all.append(volume := Volume(name, object_store))
        return volume

    def remove(self, volume: Volume) -> None:
        """Forget the volume, and erase its files."""
        self.all.remove(volume)
        volume.disk.erase()

"""A private folder of named folders."""

import os
import re
from pathlib import Path

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.stored import make_private_folder

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:+-]{0,127}")


class Shelf:
    """Holds volumes or snapshots. A name can never lead out of its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return bool(_NAME.fullmatch(name)) and os.path.isdir(self.folder / name)

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*") if path.name in self)

    def place_for(self, name: str) -> Path:
        """Where the folder of that name goes. The shelf is made if need be."""
        if not _NAME.fullmatch(name):
            raise ConfigurationError(f"Offline, a name is up to 128 letters, digits and '._:+-', not {name!r}.")
        make_private_folder(self.folder)
        return self.folder / name

"""Where things are kept."""

from pathlib import Path

from platformdirs import user_data_path
from pydantic import field_validator

from fleet_rlm.config.concern import Concern, variable


class HomeSettings(Concern):
    """The data folder."""

    home: Path = variable("FLEET_RLM_HOME", default_factory=lambda: user_data_path("fleet-rlm"))

    @field_validator("home")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        try:
            return path.expanduser().absolute()
        except RuntimeError:
            raise ValueError("the name after ~ is not a user's; write ~/ for your own folder") from None


class StorageSettings(HomeSettings):
    """The data folder and the server's database."""

    database_url: str | None = variable("DATABASE_URL")

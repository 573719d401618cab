"""The settings that the page saves with the user's data. The environment and `.env` both beat them.

They apply in every folder, and any folder may have a `.env` that a stranger wrote. So a saved key knows what it is for.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from platformdirs import user_data_path
from pydantic import SecretStr

from fleet_rlm.config.env_file import file_variables, read_env_file
from fleet_rlm.config.refusal import refusal

Variables = Mapping[str, str]

SAVABLE = ("DSPY_", "DAYTONA_", "FLEET_RLM_PROVIDER")
"""How their names begin."""
VERSION_LINE = "FLEET_RLM_SETTINGS_VERSION=1\n"
_DAYTONA_ADDRESSES = ("DAYTONA_API_URL", "DAYTONA_V2_API_URL")


class SavedKey(SecretStr):
    """A key, with the model and the addresses that were saved beside it."""

    def __init__(self, name: str, saved: Variables) -> None:
        super().__init__(saved[name])
        self.model = saved.get("DSPY_LM_MODEL")
        addresses = [saved.get("DSPY_LM_API_BASE")]
        if name == "DSPY_DELEGATE_LM_API_KEY":
            self.model = saved.get("DSPY_DELEGATE_LM_MODEL", self.model)
            addresses = [saved.get("DSPY_DELEGATE_LM_API_BASE", addresses[0])]
        elif name == "DAYTONA_API_KEY":
            addresses = list(map(saved.get, _DAYTONA_ADDRESSES))
        self._addresses = {address.rstrip("/") for address in addresses if address}

    def is_for(self, address: str) -> bool:
        """Whether this address was saved beside it."""
        return address.rstrip("/") in self._addresses


def find_saved_file(environment: Variables, file: Variables) -> Path:
    """In the data folder. As its name begins with `.env`, it is never sent to a sandbox or served from a root."""
    home = environment.get("FLEET_RLM_HOME") or file.get("FLEET_RLM_HOME") or str(user_data_path("fleet-rlm"))
    return Path(os.path.expanduser(home.strip()), ".env.settings").absolute()


def read_saved_file(path: Path) -> str:
    """The file's text. One that is not there yet has only its version."""
    text = read_env_file(path) if os.path.isfile(path) else VERSION_LINE
    if (version := file_variables(text).get("FLEET_RLM_SETTINGS_VERSION", "1")) != "1":
        raise refusal(f"{path} has format version {version}. Upgrade fleet-rlm to open it.")
    return text


def saved_variables(environment: Variables, file: Variables) -> dict[str, str]:
    """All that is saved in the data folder that these two name."""
    return file_variables(read_saved_file(find_saved_file(environment, file)))


def applying(saved: Variables, environment: Variables, file: Variables) -> dict[str, str]:
    """Without what belongs to a service that is replaced, so that a saved address draws no other service's calls."""

    def above(*names: str) -> str:
        return next((value for name in names for source in (environment, file) if (value := source.get(name))), "")

    def is_replaced(prefix: str, *keys: str) -> bool:
        model, own = above(f"{prefix}_MODEL"), saved.get(f"{prefix}_MODEL")
        return bool(model and own and (model != own or above(*keys)))

    left: list[str] = []
    if is_replaced("DSPY_LM", "DSPY_LLM_API_KEY", "DSPY_LM_API_KEY"):
        left += ["DSPY_LM_API_BASE", "DSPY_LM_MODEL_TYPE", "DSPY_LM_MAX_TOKENS", "DSPY_DELEGATE_"]
        if "DSPY_LM_API_BASE" in saved:  # Otherwise it is the vendor's, and serves the vendor's other models.
            left += ["DSPY_LLM_API_KEY", "DSPY_LM_API_KEY"]
    if is_replaced("DSPY_DELEGATE_LM", "DSPY_DELEGATE_LM_API_KEY"):
        left += ["DSPY_DELEGATE_"]
    if above("DAYTONA_API_KEY") and "DAYTONA_API_KEY" in saved:
        left += ["DAYTONA_"]
    return {name: value for name, value in saved.items() if not name.startswith(tuple(left))}

"""Settings. An argument beats the environment, which beats `.env`.

Code loads only the concern that it uses, as in `HomeSettings.load().home`, so that a bad value stops nothing else.
"""

from typing import Any

from fleet_rlm.config.concern import MASK as MASK
from fleet_rlm.config.concern import VARIABLES as VARIABLES
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.config.models import configure_planner_from_env as configure_planner_from_env
from fleet_rlm.config.models import get_delegate_lm_from_env as get_delegate_lm_from_env
from fleet_rlm.config.models import get_planner_lm_from_env as get_planner_lm_from_env
from fleet_rlm.config.providers import DaytonaSettings, OfflineSettings
from fleet_rlm.config.services import MlflowSettings, PostHogSettings, ServerSettings

ProviderName = str
"""A name in `providers/registry.py`."""


class Settings(PostHogSettings, MlflowSettings, ServerSettings, ModelSettings, DaytonaSettings, OfflineSettings):
    """Everything that the environment can set. It serves wherever one concern is wanted."""


def load_settings(**arguments: Any) -> Settings:
    """All the settings, or an error that names every bad one. Arguments are named as the fields of `Settings`."""
    return Settings.load(**arguments)

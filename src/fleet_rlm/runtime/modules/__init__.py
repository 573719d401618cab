"""Ready-made modules: typed signatures for common jobs, as agent tools and from Python."""

from fleet_rlm.runtime.modules.registry import MODULES, ReadyModule
from fleet_rlm.runtime.modules.running import start_module

__all__ = ["MODULES", "ReadyModule", "start_module"]

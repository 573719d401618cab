"""Ready-made modules: typed signatures for common jobs, as agent tools and from Python."""

from fleet_rlm.runtime.modules.registry import MODULES, ReadyModule
from fleet_rlm.runtime.modules.running import ModuleResult, run_module, start_module

__all__ = ["MODULES", "ModuleResult", "ReadyModule", "run_module", "start_module"]

"""A safe, lasting, fast place for DSPy's Recursive Language Models to run code.

Each name is imported when it is first used, so importing the package loads neither DSPy nor an SDK.
"""

import sys
from importlib import import_module

from .integrations import MovedModules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .config import configure_planner_from_env as configure_planner_from_env
    from .config import get_delegate_lm_from_env as get_delegate_lm_from_env
    from .config import get_planner_lm_from_env as get_planner_lm_from_env
    from .driver.helpers.chunking import chunk_by_headers as chunk_by_headers
    from .driver.helpers.chunking import chunk_by_json_keys as chunk_by_json_keys
    from .driver.helpers.chunking import chunk_by_size as chunk_by_size
    from .driver.helpers.chunking import chunk_by_timestamps as chunk_by_timestamps
    from .errors import AuthenticationError as AuthenticationError
    from .errors import ConfigurationError as ConfigurationError
    from .errors import ConfinementError as ConfinementError
    from .errors import ExecutionCrashed as ExecutionCrashed
    from .errors import ExecutionInterrupted as ExecutionInterrupted
    from .errors import ExecutionTimeout as ExecutionTimeout
    from .errors import ImageError as ImageError
    from .errors import ModelError as ModelError
    from .errors import QuotaError as QuotaError
    from .errors import SandboxError as SandboxError
    from .errors import SandboxLost as SandboxLost
    from .errors import WorkspaceError as WorkspaceError
    from .interpreter.interpreter import DaytonaInterpreter as DaytonaInterpreter
    from .interpreter.pool import SandboxPool as SandboxPool
    from .interpreter.runtime import DaytonaSandboxRuntime as DaytonaSandboxRuntime
    from .interpreter.session import DaytonaSandboxSession as DaytonaSandboxSession
    from .interpreter.snapshots import abuild_snapshot as abuild_snapshot
    from .interpreter.snapshots import adelete_snapshot as adelete_snapshot
    from .interpreter.snapshots import aget_snapshot as aget_snapshot
    from .interpreter.snapshots import alist_snapshots as alist_snapshots
    from .interpreter.snapshots import aresolve_snapshot as aresolve_snapshot
    from .interpreter.snapshots import build_snapshot as build_snapshot
    from .interpreter.snapshots import delete_snapshot as delete_snapshot
    from .interpreter.snapshots import get_snapshot as get_snapshot
    from .interpreter.snapshots import list_snapshots as list_snapshots
    from .interpreter.snapshots import resolve_snapshot as resolve_snapshot
    from .runs.budget import Budget as Budget
    from .runs.budget import Usage as Usage
    from .runs.events import StreamEvent as StreamEvent
    from .runs.running import Running as Running
    from .runtime.agent.chat_agent import DaytonaWorkbenchChatAgent as DaytonaWorkbenchChatAgent
    from .runtime.agent.chat_agent import RLMReActChatAgent as RLMReActChatAgent
    from .runtime.agent.tools.base import agent_tool as agent_tool
    from .runtime.agent.turn import TurnResult as TurnResult
    from .runtime.ask import AskResult as AskResult
    from .runtime.ask import aask as aask
    from .runtime.ask import ask as ask
    from .runtime.ask import start_ask as start_ask
    from .runtime.batch import arun_batch as arun_batch
    from .runtime.batch import run_batch as run_batch
    from .runtime.evaluation.module import AskModule as AskModule
    from .runtime.evaluation.report import Evaluation as Evaluation
    from .runtime.evaluation.rewards import CitationReward as CitationReward
    from .runtime.evaluation.rewards import CostReward as CostReward
    from .runtime.evaluation.rewards import MatchReward as MatchReward
    from .runtime.evaluation.runner import evaluate as evaluate
    from .runtime.evaluation.tasks import generate_tasks as generate_tasks
    from .runtime.modules.registry import MODULES as MODULES
    from .runtime.modules.running import ModuleResult as ModuleResult
    from .runtime.modules.running import arun_module as arun_module
    from .runtime.modules.running import run_module as run_module
    from .runtime.modules.running import start_module as start_module
    from .runtime.skills.store import Skills as Skills
    from .sandbox.results import CellEvent as CellEvent
    from .sandbox.results import CellResult as CellResult
    from .sandbox.results import Submission as Submission
    from .sandbox.snapshots import SnapshotInfo as SnapshotInfo
    from .sandbox.spec import Limits as Limits
    from .sandbox.spec import SandboxSpec as SandboxSpec
    from .workspace.citations import Citation as Citation

_NAMES = {
    "config": ["configure_planner_from_env", "get_delegate_lm_from_env", "get_planner_lm_from_env"],
    "driver.helpers.chunking": ["chunk_by_headers", "chunk_by_json_keys", "chunk_by_size", "chunk_by_timestamps"],
    "errors": [
        "AuthenticationError",
        "ConfigurationError",
        "ConfinementError",
        "ExecutionCrashed",
        "ExecutionInterrupted",
        "ExecutionTimeout",
        "ImageError",
        "ModelError",
        "QuotaError",
        "SandboxError",
        "SandboxLost",
        "WorkspaceError",
    ],
    "interpreter.interpreter": ["DaytonaInterpreter"],
    "interpreter.pool": ["SandboxPool"],
    "interpreter.runtime": ["DaytonaSandboxRuntime"],
    "interpreter.snapshots": [
        "abuild_snapshot",
        "adelete_snapshot",
        "aget_snapshot",
        "alist_snapshots",
        "aresolve_snapshot",
        "build_snapshot",
        "delete_snapshot",
        "get_snapshot",
        "list_snapshots",
        "resolve_snapshot",
    ],
    "runs.budget": ["Budget", "Usage"],
    "runs.events": ["StreamEvent"],
    "runs.running": ["Running"],
    "runtime.ask": ["AskResult", "aask", "ask", "start_ask"],
    "runtime.agent.chat_agent": ["DaytonaWorkbenchChatAgent", "RLMReActChatAgent"],
    "runtime.agent.turn": ["TurnResult"],
    "runtime.modules.registry": ["MODULES"],
    "runtime.modules.running": ["ModuleResult", "arun_module", "run_module", "start_module"],
    "runtime.skills.store": ["Skills"],
    "runtime.agent.tools.base": ["agent_tool"],
    "runtime.batch": ["arun_batch", "run_batch"],
    "workspace.citations": ["Citation"],
    "runtime.evaluation.module": ["AskModule"],
    "runtime.evaluation.report": ["Evaluation"],
    "runtime.evaluation.rewards": ["CitationReward", "CostReward", "MatchReward"],
    "runtime.evaluation.runner": ["evaluate"],
    "runtime.evaluation.tasks": ["generate_tasks"],
    "sandbox.results": ["CellEvent", "CellResult", "Submission"],
    "interpreter.session": ["DaytonaSandboxSession"],
    "sandbox.snapshots": ["SnapshotInfo"],
    "sandbox.spec": ["Limits", "SandboxSpec"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)

# First, or a module in a package that has moved would be loaded a second time. It answers only for our old names.
sys.meta_path.insert(0, MovedModules())


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

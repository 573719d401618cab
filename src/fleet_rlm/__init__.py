"""A safe, lasting, fast place for DSPy's Recursive Language Models to run code.

Each name is imported when it is first used, so importing the package loads neither DSPy nor an SDK.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .config import configure_planner_from_env as configure_planner_from_env
    from .config import get_delegate_lm_from_env as get_delegate_lm_from_env
    from .config import get_planner_lm_from_env as get_planner_lm_from_env
    from .driver.chunking import chunk_by_headers as chunk_by_headers
    from .driver.chunking import chunk_by_json_keys as chunk_by_json_keys
    from .driver.chunking import chunk_by_size as chunk_by_size
    from .driver.chunking import chunk_by_timestamps as chunk_by_timestamps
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
    from .integrations.providers.daytona.interpreter import DaytonaInterpreter as DaytonaInterpreter
    from .integrations.providers.daytona.pool import SandboxPool as SandboxPool
    from .integrations.providers.daytona.runtime import DaytonaSandboxRuntime as DaytonaSandboxRuntime
    from .integrations.providers.daytona.snapshots import abuild_snapshot as abuild_snapshot
    from .integrations.providers.daytona.snapshots import adelete_snapshot as adelete_snapshot
    from .integrations.providers.daytona.snapshots import aget_snapshot as aget_snapshot
    from .integrations.providers.daytona.snapshots import alist_snapshots as alist_snapshots
    from .integrations.providers.daytona.snapshots import aresolve_snapshot as aresolve_snapshot
    from .integrations.providers.daytona.snapshots import build_snapshot as build_snapshot
    from .integrations.providers.daytona.snapshots import delete_snapshot as delete_snapshot
    from .integrations.providers.daytona.snapshots import get_snapshot as get_snapshot
    from .integrations.providers.daytona.snapshots import list_snapshots as list_snapshots
    from .integrations.providers.daytona.snapshots import resolve_snapshot as resolve_snapshot
    from .rlm.budget import Budget as Budget
    from .rlm.budget import Usage as Usage
    from .rlm.events import StreamEvent as StreamEvent
    from .rlm.running import Running as Running
    from .runtime.agent.chat_agent import DaytonaWorkbenchChatAgent as DaytonaWorkbenchChatAgent
    from .runtime.agent.chat_agent import RLMReActChatAgent as RLMReActChatAgent
    from .runtime.agent.turn import TurnResult as TurnResult
    from .runtime.ask import AskResult as AskResult
    from .runtime.ask import aask as aask
    from .runtime.ask import ask as ask
    from .runtime.ask import start_ask as start_ask
    from .runtime.batch import arun_batch as arun_batch
    from .runtime.batch import run_batch as run_batch
    from .runtime.citations import Citation as Citation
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
    from .runtime.tools.base import agent_tool as agent_tool
    from .sandbox.results import CellEvent as CellEvent
    from .sandbox.results import CellResult as CellResult
    from .sandbox.results import Submission as Submission
    from .sandbox.session import DaytonaSandboxSession as DaytonaSandboxSession
    from .sandbox.snapshots import SnapshotInfo as SnapshotInfo
    from .sandbox.spec import Limits as Limits
    from .sandbox.spec import SandboxSpec as SandboxSpec

_NAMES = {
    "config": ["configure_planner_from_env", "get_delegate_lm_from_env", "get_planner_lm_from_env"],
    "driver.chunking": ["chunk_by_headers", "chunk_by_json_keys", "chunk_by_size", "chunk_by_timestamps"],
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
    "integrations.providers.daytona.interpreter": ["DaytonaInterpreter"],
    "integrations.providers.daytona.pool": ["SandboxPool"],
    "integrations.providers.daytona.runtime": ["DaytonaSandboxRuntime"],
    "integrations.providers.daytona.snapshots": [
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
    "rlm.budget": ["Budget", "Usage"],
    "rlm.events": ["StreamEvent"],
    "rlm.running": ["Running"],
    "runtime.ask": ["AskResult", "aask", "ask", "start_ask"],
    "runtime.agent.chat_agent": ["DaytonaWorkbenchChatAgent", "RLMReActChatAgent"],
    "runtime.agent.turn": ["TurnResult"],
    "runtime.modules.registry": ["MODULES"],
    "runtime.modules.running": ["ModuleResult", "arun_module", "run_module", "start_module"],
    "runtime.skills.store": ["Skills"],
    "runtime.tools.base": ["agent_tool"],
    "runtime.batch": ["arun_batch", "run_batch"],
    "runtime.citations": ["Citation"],
    "runtime.evaluation.module": ["AskModule"],
    "runtime.evaluation.report": ["Evaluation"],
    "runtime.evaluation.rewards": ["CitationReward", "CostReward", "MatchReward"],
    "runtime.evaluation.runner": ["evaluate"],
    "runtime.evaluation.tasks": ["generate_tasks"],
    "sandbox.results": ["CellEvent", "CellResult", "Submission"],
    "sandbox.session": ["DaytonaSandboxSession"],
    "sandbox.snapshots": ["SnapshotInfo"],
    "sandbox.spec": ["Limits", "SandboxSpec"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

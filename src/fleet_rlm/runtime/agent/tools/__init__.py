"""The agent's own tools."""

import dspy

from fleet_rlm.runtime.agent.tools.base import tools_of
from fleet_rlm.runtime.agent.tools.delegation import DelegationTools
from fleet_rlm.runtime.agent.tools.documents import DocumentTools
from fleet_rlm.runtime.agent.tools.execution import ExecutionTools
from fleet_rlm.runtime.agent.tools.files import FileTools
from fleet_rlm.runtime.agent.tools.mapping import MapTools
from fleet_rlm.runtime.agent.tools.memory import BufferTools, CoreMemoryTools, VolumeTools
from fleet_rlm.runtime.agent.tools.modules import module_tool
from fleet_rlm.runtime.core_memory import CoreMemory
from fleet_rlm.runtime.modules import MODULES
from fleet_rlm.runtime.workspace import Workspace


def built_in_tools(workspace: Workspace, memory: CoreMemory) -> list[dspy.Tool]:
    """All of them, for one agent. Those for lasting notes are there only with a volume."""
    kinds = [DocumentTools, FileTools, ExecutionTools, DelegationTools, MapTools, BufferTools]
    kinds += [VolumeTools] if workspace.volume_name else []
    modules = [module_tool(module, DelegationTools(workspace), memory) for module in MODULES.values()]
    return tools_of(*(kind(workspace) for kind in kinds), CoreMemoryTools(memory)) + modules

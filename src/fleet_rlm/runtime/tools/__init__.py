"""The agent's own tools."""

import dspy

from fleet_rlm.runtime.agent.core_memory import CoreMemory
from fleet_rlm.runtime.agent.workspace import Workspace
from fleet_rlm.runtime.tools.base import tools_of


def built_in_tools(workspace: Workspace, memory: CoreMemory) -> list[dspy.Tool]:
    return tools_of()

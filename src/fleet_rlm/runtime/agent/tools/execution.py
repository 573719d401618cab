"""Running code, commands and background processes."""

from typing import Any

from fleet_rlm.driver.agent_tools import PAGE_CHARACTERS
from fleet_rlm.driver.cells import clip
from fleet_rlm.errors import SandboxError
from fleet_rlm.interpreter.equipment import explain_shortage
from fleet_rlm.runtime.agent.tools.base import agent_tool, this_run
from fleet_rlm.runtime.agent.tools.remote import SandboxTools
from fleet_rlm.runtime.agent.tools.risk import is_risky_command
from fleet_rlm.runtime.agent.tools.shell import hidden_checks

_KILLING_SECONDS = 5


class ExecutionTools(SandboxTools):
    """The tools that run something in the sandbox."""

    @agent_tool("execute")
    def run_python(self, code: str) -> dict[str, Any]:
        """Run Python. Variables last. Open figures and files under ARTIFACTS_PATH go to the user."""
        files = this_run().files.paths
        earlier = set(files)
        result = self.workspace.interpreter._run(code, None, {})
        made = [name for name in list(files) if name not in earlier]
        output = result.text + (f"SUBMIT: {result.submitted!r}" if result.submitted is not None else "")
        outcome = {"exit_code": int(bool(result.error_kind)), "output": clip(output, PAGE_CHARACTERS)}
        return outcome | ({"artifacts": made} if made else {})

    @agent_tool("execute", risky=is_risky_command)
    def run_command(self, command: str, timeout: float = 120) -> dict[str, Any]:
        """Run a shell command in the working directory. It is killed after `timeout` seconds."""
        if not 0 < timeout <= max(self.workspace.timeout, 120):
            raise ValueError(
                f"timeout must be over 0 and at most {max(self.workspace.timeout, 120):g} s. "
                "For longer, use start_background_process."
            )
        with self.fresh(timeout + _KILLING_SECONDS) as interpreter:
            result = self.call_in(
                interpreter, "run_command", command=command, timeout=timeout, watch=hidden_checks(command)
            )
        inside = result.get("failed_inside", {})
        codes = [result.get("exit_code"), *inside.values()] if isinstance(inside, dict) else [None]
        if not all(isinstance(code, int) for code in codes):
            raise SandboxError("The sandbox's reply about a command is malformed.")
        note = explain_shortage(self.workspace.session, command, f"{result.get('stdout')}\n{result.get('stderr')}")
        return result | ({"note": note.strip()} if note else {})

    @agent_tool(risky=is_risky_command)
    def start_background_process(self, command: str) -> dict[str, Any]:
        """Start a shell command that runs on, such as a server."""
        return {"process_id": self.call("start_background_process", command=command)["value"]}

    @agent_tool("read")
    def read_process_logs(self, process_id: str) -> dict[str, Any]:
        """The end of a background process's output, and whether it runs."""
        return self.call("read_process_logs", process_id=process_id, max_bytes=PAGE_CHARACTERS)

    @agent_tool()
    def kill_process(self, process_id: str) -> dict[str, Any]:
        """Stop a background process."""
        return self.call("stop_process", process_id=process_id)

"""A provider that is made from a command."""

import subprocess
from collections.abc import Collection, Sequence

from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.forks import hold_forks
from fleet_rlm.providers.command.sandbox import ARGV, CommandSandbox, Process
from fleet_rlm.sandbox.provider import Provider, Sandbox, SandboxInfo, SandboxRequest
from fleet_rlm.sandbox.spec import SandboxSpec

_NEED_NO_SUPPORT = {"env", "labels", "lease_seconds"}


class CommandProvider(Provider):
    """A place that can run `python3` with its stdin and stdout. Give it a `name`, and `command` or `start`.

    The driver, its lines and all files travel over those two pipes. The sandbox ends when stdin closes.
    """

    isolation: str = "none"
    """What keeps the code in, in a word. This class itself confines nothing."""
    supports: Collection[str] = ()
    """The fields of `SandboxSpec` that the subclass applies. Others are refused, but `env` always works."""

    def command(self, argv: Sequence[str], spec: SandboxSpec) -> Sequence[str]:
        """A command line of this machine that runs `argv` in a sandbox, with no terminal."""
        raise NotImplementedError(f"{type(self).__name__} must define `command` or `start`.")

    def start(self, argv: Sequence[str], spec: SandboxSpec) -> Process:
        """Run `argv` in a sandbox. Override this where an SDK does so, and return something like a `Popen`."""
        command, pipe = self.command(argv, spec), subprocess.PIPE
        # Ctrl-C is for the host, so the command gets a session, or on Windows a console, of its own.
        with hold_forks():
            flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
            return subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, creationflags=flags
            )

    def create(self, request: SandboxRequest) -> Sandbox:
        """Start the command. A spec that asks for more than `supports` is refused."""
        asked = request.spec.model_dump(exclude_defaults=True).keys()
        if refused := sorted(asked - _NEED_NO_SUPPORT - set(self.supports)):
            raise ConfigurationError(f"The {self.name} provider cannot apply {', '.join(refused)}.")
        try:
            process = self.start(ARGV, request.spec)
        except OSError as error:
            raise SandboxError(f"The {self.name} provider could not start its command: {error}") from error
        return CommandSandbox(process, request, self.isolation)

    def list_sandboxes(self) -> list[SandboxInfo]:
        """Each ends with its host, so none is ever left to find."""
        return []

    def delete_sandbox(self, sandbox_id: str) -> None:
        """None is listed, so there is none to delete."""

    def check(self) -> str:
        """Override it to try the service itself."""
        return "it is installed"

"""Every error that fleet-rlm raises.

CodeInterpreterError            DSPy's: the run cannot go on
    CodeExecutionError          DSPy's: the model sees it and can go on
        ExecutionTimeout
        ExecutionInterrupted
        ExecutionCrashed
    ConfigurationError
    ModelError
    SandboxError
        AuthenticationError
        ConfinementError
        ImageError
        QuotaError
        WorkspaceError
            MergeConflict
        SandboxLost
"""

from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError


class ExecutionTimeout(CodeExecutionError):
    """The cell ran past its time limit and was stopped."""


class ExecutionInterrupted(CodeExecutionError):
    """The cell was stopped by `interrupt()`."""


class ExecutionCrashed(CodeExecutionError):
    """The cell killed its process, and the state from before it was restored."""


class ConfigurationError(CodeInterpreterError, ValueError):
    """A setting or argument is wrong, or asks for something that the provider cannot do."""


class ModelError(CodeInterpreterError):
    """The model could not be reached, refused, or gave replies that cannot be read."""


class SandboxError(CodeInterpreterError):
    """A sandbox could not be made or used."""


class AuthenticationError(SandboxError):
    """Daytona refused the key."""


class ConfinementError(SandboxError):
    """This machine cannot confine an offline sandbox."""


class ImageError(SandboxError):
    """The image or snapshot is missing, failed to build, or has no usable Python."""


class QuotaError(SandboxError):
    """The account has no room for another sandbox now."""


class WorkspaceError(SandboxError):
    """The repo or the context files could not be put in the sandbox."""


class MergeConflict(WorkspaceError):
    """Changes clash with others or are not allowed, so none was applied. `conflicts` says why, for each path."""

    def __init__(self, conflicts: dict[str, str]) -> None:
        super().__init__("Nothing was applied.")
        self.conflicts = conflicts

    def __str__(self) -> str:
        return self.message + "".join(f"\n  {path}: {why}" for path, why in self.conflicts.items())


class SandboxLost(SandboxError):
    """The sandbox and its variables are gone: it ended, expired, broke the protocol or cannot be reached."""

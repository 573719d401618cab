"""How large a sandbox must be for its inputs."""

import math

from fleet_rlm.providers.offline.launch import DEFAULT_FILE_SIZE_MIB, DEFAULT_MEMORY_MIB
from fleet_rlm.sandbox.spec import SandboxSpec

_DEFAULT_V0_MEMORY_MIB = 1024
_MOST_V0_MEMORY_MIB, _MOST_V0_DISK_MIB = 8192, 10240


def sized(spec: SandboxSpec, provider: str, size: int) -> SandboxSpec:
    """The spec with room for inputs of this many bytes, wherever it leaves the choice open.

    On `daytona` a sandbox grows by itself up to the account's limits, so any size would only hold it down.
    """

    def whole_gib(amount: float) -> int:
        return 1024 * math.ceil(amount / 1024)

    mib = size / 2**20
    memory = whole_gib(512 + 3 * mib)  # Code that reads a file whole has it as bytes, as text and as lines.
    if memory <= _DEFAULT_V0_MEMORY_MIB:
        return spec
    wanted = {}
    if provider == "offline":
        wanted = {
            "memory_mib": max(memory, DEFAULT_MEMORY_MIB),
            "file_size_mib": max(whole_gib(mib), DEFAULT_FILE_SIZE_MIB),
        }
    elif provider == "daytona-v0" and not spec.snapshot:
        disk = whole_gib(2048 + 2 * mib)  # The archive lies beside the files until it is unpacked.
        wanted = {"memory_mib": min(memory, _MOST_V0_MEMORY_MIB), "disk_mib": min(disk, _MOST_V0_DISK_MIB)}
    return spec.model_copy(update={name: value for name, value in wanted.items() if getattr(spec, name) is None})

"""How large a sandbox must be for its inputs."""

import math

from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.spec import SandboxSpec

_SMALLEST_DEFAULT_MEMORY_MIB = 1024


def whole_gib(mib: float) -> int:
    """Rounded up to a multiple of 1024."""
    return 1024 * math.ceil(mib / 1024)


def sized(spec: SandboxSpec, provider: Provider, size: int) -> SandboxSpec:
    """The spec with room for inputs of this many bytes, wherever it leaves the choice open."""
    mib = size / 2**20
    memory = whole_gib(512 + 3 * mib)  # Code that reads a file whole has it as bytes, as text and as lines.
    if memory <= _SMALLEST_DEFAULT_MEMORY_MIB:
        return spec
    wanted = provider.sizes_for(spec, memory, mib)
    return spec.model_copy(update={name: value for name, value in wanted.items() if getattr(spec, name) is None})

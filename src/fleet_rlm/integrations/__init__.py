"""Import paths of earlier releases, which programs and saved DSPy programs name. Nothing new goes here."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    **{
        f"integrations.providers.daytona.{name}": f"interpreter.{name}"
        for name in ("factory", "pool", "runtime", "smoke", "snapshots")
    },
    "integrations.diagnostics": "interpreter.diagnostics",
    "integrations.observability": "observability",
    "rlm": "runs",
    "runtime.citations": "workspace.citations",
    "runtime.tools": "runtime.agent.tools",
    "sandbox.session": "interpreter.session",
}


class MovedModules:
    """An import hook that gives a module under its old name: the same object, so that patching it works too."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            if f"{name}.".startswith(f"fleet_rlm.{old}."):
                return ModuleSpec(name, self, loader_state=name.replace(f".{old}", f".{new}", 1))  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)

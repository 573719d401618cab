"""What a sandbox has: a line of the model's prompt, and what to say when code asks for a package that it lacks."""

import functools
import logging
import os
import re
import sys
import weakref

from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.runs.run import current_run

logger = logging.getLogger(__name__)

_START = "In this sandbox: "
BEFORE_START = f"{_START}do not count on a network. Write files in the working directory or with tempfile."
_FOR_THE_USER = (
    " Save files for the user in the folder ARTIFACTS_PATH, a global and an environment variable;"
    " nothing else reaches them but your edits to their repo or folders."
    " Wait for a process that writes one before you finish."
    " Figures that a cell leaves open are saved there and closed."
)

_NOTABLE = (
    *("numpy", "pandas", "polars", "duckdb", "pyarrow", "scipy", "scikit-learn", "statsmodels", "sympy", "networkx"),
    *("matplotlib", "seaborn", "plotly", "pillow", "openpyxl", "pypdf", "beautifulsoup4", "lxml", "pyyaml"),
    *("torch", "tensorflow", "jax", "transformers", "xgboost", "requests", "httpx", "pytest", "dspy"),
)
_PROMPT_NAMES, _NOTE_NAMES = 16, 30
_WITHOUT_SOCKETS = ("landlock+seccomp", "seatbelt")

_NO_MODULE = re.compile(r"No module named (?:\\?'(\w{1,60})\\?'|(\w{1,60})(?=$|\\n))", re.MULTILINE)
_STARTS_PYTHON = re.compile(r"\b(?:python[\d.]*|pytest|sys\.executable)\b")
_INSTALLS = re.compile(r"\b(?:pip3?|uv|conda|mamba|poetry)\W{1,8}(?:install|add)\b")
_NOT_INSTALLED = re.compile(
    r"No matching distribution|No module named pip|externally-managed|Could not install|Failed to fetch"
    r"|(?:pip3?|uv|conda|mamba|poetry): (?:command )?not found|(?:No such file or directory|denied): '(?:pip3?|uv)'"
)

_warned: "weakref.WeakSet[DaytonaSandboxSession]" = weakref.WeakSet()


def describe(session: DaytonaSandboxSession) -> str:
    """One line, from what the driver's greeting and the provider have said already."""
    version = re.match(r"\d\.\d{1,2}", session.driver.greeting.python)
    python = f"Python {version[0]}" if version else "Python"
    has_tmp = session.provider != "offline" or session.isolation.startswith("namespaces")
    temporary = "/tmp" if has_tmp else "$TMPDIR or tempfile, not /tmp"
    packages = _packages(session, _PROMPT_NAMES)
    files = f"For temporary files use {temporary}.{_FOR_THE_USER if current_run() else ''}"
    return f"{_START}{python} with {packages}. {_network(session)} {files}"


def with_description(instructions: str, description: str) -> str:
    """The same instructions, for the sandbox that is known now."""
    return re.sub(f"(?m)^{_START}.*", lambda _: description, instructions, count=1)


def explain_shortage(session: DaytonaSandboxSession, code: str, output: str, error: str = "") -> str:
    """If an import or an install failed: warn the user, once, and return a note for the model."""
    # Output alone proves nothing: it may be a log that the code was asked to read.
    failures = f"{error}\n{output}" if _STARTS_PYTHON.search(code) else error
    names = (quoted or bare for quoted, bare in _NO_MODULE.findall(failures))
    if _INSTALLS.search(code) and _NOT_INSTALLED.search(f"{error}\n{output}"):
        problem = "Code in the sandbox failed to install a package."
    elif module := next((name for name in names if name not in sys.stdlib_module_names), None):
        problem = f"Code in the sandbox needed the module {module}, which is not installed."
    else:
        return ""
    if session not in _warned:
        _warned.add(session)
        _warn(f"{problem} {_remedy(session)}")
    advice = " Only the user can add packages, so work with these." if _is_cut_off(session) else ""
    return f"[This sandbox started with {_packages(session, _NOTE_NAMES)}.{advice}]\n"


def _packages(session: DaytonaSandboxSession, limit: int) -> str:
    """Those that the user asked for come first."""
    installed, spec = session.driver.greeting.packages, session.driver.spec
    if installed is None:
        return "packages that importlib.metadata.distributions() lists"
    asked = spec.packages if spec else ()
    # Local projects are installed after the greeting.
    projects = [f"the project {os.path.basename(each)}" for each in asked if os.path.isabs(each)]
    first = [re.sub(r"[_.]", "-", re.split(r"[^\w.-]", each.lower())[0]) for each in (*asked, *_NOTABLE)]
    names = list(dict.fromkeys([*projects, *(name for name in first if name in installed), *sorted(installed)]))
    more = f" and {len(names) - limit} more packages" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more or "only the standard library"


def _network(session: DaytonaSandboxSession) -> str:
    allowed = session.driver.spec and session.driver.spec.network
    if session.isolation in _WITHOUT_SOCKETS:
        return "There is no network, not even 127.0.0.1."
    if _is_cut_off(session):
        return "There is no network but its own 127.0.0.1."
    if isinstance(allowed, tuple):
        return f"The network reaches only {', '.join(allowed)}."
    return "Do not count on a network."  # Even if it is asked for, the provider's own rules may narrow it.


def is_sealed(session: DaytonaSandboxSession) -> bool:
    """Whether all that code does ends with the sandbox."""
    return _is_cut_off(session) and not session.volume_path


def _is_cut_off(session: DaytonaSandboxSession) -> bool:
    spec = session.driver.spec
    is_closed = spec is not None and (
        spec.network in (False, ()) or (session.provider == "docker" and not spec.network)
    )
    return is_closed or session.isolation in _WITHOUT_SOCKETS or session.isolation.startswith("namespaces")


def _remedy(session: DaytonaSandboxSession) -> str:
    spec = session.driver.spec
    if spec and spec.python:
        return "Install it in the environment that --python or SandboxSpec(python=...) names."
    option = "--package NAME or SandboxSpec(packages=[...])"
    if spec and spec.snapshot:
        return f"Build a snapshot that has it, or give {option} in the snapshot's place."
    return f"To add packages, give {option}."


def _warn(message: str) -> None:
    if run := current_run():
        run.emit("warning", message, code="missing_package")
    else:
        _log_once(message)


@functools.lru_cache(maxsize=64)
def _log_once(message: str) -> None:
    logger.warning("%s", message)

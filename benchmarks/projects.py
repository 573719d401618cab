"""Do real projects' tests end in the offline sandbox as they do in a plain run of the same Python?

uv run python benchmarks/projects.py [NAME ...]

It fetches the projects from PyPI, and the plain run is not confined.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from fleet_rlm import DaytonaInterpreter, SandboxSpec

# Each project's version, and the arguments for pytest.
PROJECTS = {
    # Local servers. The tests left out install packages, or name an address at which they started nothing.
    "pytest-httpserver": (
        "1.1.3",
        "tests --ignore=tests/test_release.py --ignore=tests/test_port_changing.py "
        "--ignore=tests/examples/test_howto_timeout_requests.py",
    ),
    # Subprocesses, signals and terminals. The tests left out sleep for half a minute between them.
    "sh": (
        "2.2.2",
        "tests/sh_test.py -k 'not (general_signal or bad_sig or grandchild_no_sighup or test_piped_generator)'",
    ),
    # Files, pagers and editors.
    "click": ("8.1.8", "tests"),
}
TOOLS = ("pytest==8.3.5", "requests==2.32.3", "werkzeug==3.1.3")
REPORT = "outcomes.xml"
SUITE_SECONDS = 600


def make_environment(folder: Path) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip(folder, "install", *TOOLS, *(f"{name}=={version}" for name, (version, _) in PROJECTS.items()))
    return folder


def pip(environment: Path, *arguments: str | Path) -> None:
    subprocess.run(
        [environment / "bin/python", "-m", "pip", "-q", "--disable-pip-version-check", *arguments], check=True
    )


def fetch(environment: Path, name: str, folder: Path) -> Path:
    pip(environment, "download", "--no-deps", "--no-binary", name, "--dest", folder, f"{name}=={PROJECTS[name][0]}")
    [archive] = folder.iterdir()
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def run_plainly(environment: Path, source: Path, command: str) -> str:
    # None of the user's settings: a proxy would take requests off loopback.
    env = {"PATH": f"{environment}/bin:{os.defpath}", "HOME": str(source.parent), "LANG": "C.UTF-8"}
    quiet = subprocess.DEVNULL
    subprocess.run(shlex.split(command), cwd=source, env=env, stdin=quiet, stdout=quiet, timeout=SUITE_SECONDS)
    return (source / REPORT).read_text()


def run_in_sandbox(environment: Path, source: Path, command: str) -> str:
    archive = source.with_name(f"{source.name}.tar.gz")
    spec = SandboxSpec(python=str(environment))
    with DaytonaInterpreter(provider="offline", sandbox_spec=spec, context_paths=[archive]) as interp:
        session = interp.session
        print(f"  isolation: {session.isolation}")
        session.run(f"tar xzf {shlex.quote(session.context_paths[0])} && cd {source.name} && {command}", SUITE_SECONDS)
        return session.read_file(f"{source.name}/{REPORT}")


def outcomes(report: str) -> dict[str, tuple[str, str]]:
    """How each test ended, and why."""
    found = {}
    for case in ElementTree.fromstring(report).iter("testcase"):
        ends = ((end.tag, end.get("message", "")) for end in case if end.tag in ("failure", "error", "skipped"))
        found[f"{case.get('classname')}::{case.get('name')}"] = next(ends, ("passed", ""))
    return found


def compare(environment: Path, name: str, folder: Path) -> bool:
    print(name, PROJECTS[name][0])
    source = fetch(environment, name, folder)
    command = f"python -m pytest -q --junitxml={REPORT} {PROJECTS[name][1]}"
    results = []
    for label, run in {"sandbox": run_in_sandbox, "plain": run_plainly}.items():
        start = time.monotonic()
        results.append(outcomes(run(environment, source, command)))
        counts = Counter(end for end, _ in results[-1].values())
        print(f"  {label}: {dict(counts)} in {time.monotonic() - start:.0f} s")
    same = counts["passed"] > 0  # Two runs that cannot even collect their tests prove nothing.
    for test in sorted({*results[0], *results[1]}):
        inside, plain = (result.get(test, ("missing", "")) for result in results)
        if inside[0] != plain[0]:
            same = False
            print(f"  DIFFERS {test}\n    sandbox: {inside}\n    plain: {plain}")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default, all of: {', '.join(PROJECTS)}")
    names = parser.parse_args().names or PROJECTS
    if unknown := set(names) - set(PROJECTS):
        parser.error(f"no such project: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        environment = make_environment(Path(scratch, "environment"))
        same = [compare(environment, name, Path(scratch, name)) for name in names]
    sys.exit(not all(same))


if __name__ == "__main__":
    main()

"""Runs in an offline sandbox, and never on the host: builds `source` by PEP 517, and lays it out as installed.

Its arguments are the build requirements that the sandbox has. It writes `report.json`, and `installed.tar` if those
were enough.
"""

import importlib.metadata
import json
import os
import pkgutil
import shutil
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

_SCRIPT = "#!/usr/bin/env python3\nimport pkgutil, sys\nsys.exit(pkgutil.resolve_name({!r})())\n"


def build(here: Path, present: list[str]) -> dict[str, object]:
    wheel = source = here / "source"
    if source.is_dir():
        os.chdir(source)
        settings = Path("pyproject.toml")
        system = tomllib.loads(settings.read_text("utf-8")).get("build-system", {}) if settings.exists() else {}
        needed = system.get("requires", ["setuptools>=40.8.0"])
        if not set(needed) <= set(present):
            return {"build_requires": needed}
        sys.path[:0] = map(os.path.abspath, system.get("backend-path", []))
        backend = pkgutil.resolve_name(system.get("build-backend", "setuptools.build_meta:__legacy__"))
        needed = [*needed, *getattr(backend, "get_requires_for_build_wheel", list)()]
        if not set(needed) <= set(present):
            return {"build_requires": needed}
        (here / "wheels").mkdir()
        wheel = here / "wheels" / backend.build_wheel(str(here / "wheels"))
    return {"build_requires": present, **lay_out(wheel, here / "installed")}


def lay_out(wheel: Path, target: Path) -> dict[str, object]:
    packages, scripts = target / "site-packages", target / "bin"
    scripts.mkdir(parents=True)
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = archive.extract(member, packages)
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)
    places = {"purelib": packages, "platlib": packages, "scripts": scripts}
    for data in list(packages.glob("*.data")):
        for kind in data.iterdir():
            shutil.copytree(kind, places.get(kind.name, target), dirs_exist_ok=True)
        shutil.rmtree(data)
    (project,) = importlib.metadata.distributions(path=[str(packages)])
    for entry in project.entry_points.select(group="console_scripts"):
        (scripts / entry.name).write_text(_SCRIPT.format(f"{entry.module}:{entry.attr}"))
    for script in scripts.iterdir():
        if (content := script.read_bytes()).startswith(b"#!python"):
            script.write_bytes(b"#!/usr/bin/env python3\n" + content.partition(b"\n")[2])
        script.chmod(0o755)
    with tarfile.open(target.with_suffix(".tar"), "w") as tar:
        tar.add(target, ".")
    tags = [line for line in (project.read_text("WHEEL") or "").splitlines() if line.startswith("Tag:")]
    pure = all(tag.strip().endswith("-any") for tag in tags)
    return {"name": project.name, "requires": project.requires or [], "pure": pure}


if __name__ == "__main__":
    workspace = Path.cwd()
    (workspace / "report.json").write_text(json.dumps(build(workspace, sys.argv[1:])))

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import fleet_rlm

HEAVY = "{'dspy', 'daytona', 'daytona_sdk', 'pydantic', 'httpx'}"


def loaded_by(code, among=HEAVY):
    report = f"import sys; print(sorted({among} & sys.modules.keys()))"
    return subprocess.check_output([sys.executable, "-c", f"{code}\n{report}"], text=True).splitlines()[-1]


def test_importing_the_package_or_its_commands_loads_neither_dspy_nor_an_sdk():
    assert loaded_by("import fleet_rlm, fleet_rlm.cli; fleet_rlm.chunk_by_size") == "[]"


def test_importing_the_package_does_not_load_typing():
    # A .pth file may have loaded it already.
    assert loaded_by("import sys; sys.modules.pop('typing', None); import fleet_rlm", among={"typing"}) == "[]"


@pytest.mark.slow
def test_an_offline_run_loads_no_sdk():
    assert "daytona" not in loaded_by("import fleet_rlm; fleet_rlm.DaytonaInterpreter().execute('1')")


def test_each_public_name_resolves_and_is_known_to_type_checkers():
    tree = ast.parse(Path(fleet_rlm.__file__).with_suffix(".pyi").read_text())
    declared = {alias.asname for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert declared - {None} == set(fleet_rlm.__all__) <= set(dir(fleet_rlm))
    assert all(getattr(getattr(fleet_rlm, name), "__name__", name) == name for name in fleet_rlm.__all__)
    with pytest.raises(AttributeError, match="nothing"):
        _ = fleet_rlm.nothing


def test_the_driver_needs_only_the_standard_library_of_python_3_10():
    for path in (Path(fleet_rlm.__file__).parent / "driver").rglob("*.py"):
        for node in ast.parse(path.read_text(), feature_version=(3, 10)).body:
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
                assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, path


def test_an_old_import_path_gives_the_same_module():
    from fleet_rlm.integrations.providers.daytona.pool import SandboxPool
    from fleet_rlm.rlm import budget

    from fleet_rlm.integrations.providers.daytona.interpreter import DaytonaInterpreter

    assert (DaytonaInterpreter, SandboxPool) == (fleet_rlm.DaytonaInterpreter, fleet_rlm.SandboxPool)
    assert budget is sys.modules["fleet_rlm.runs.budget"]
    with pytest.raises(ModuleNotFoundError):
        import fleet_rlm.rlm.nothing as _  # noqa: F401


def test_every_public_name_and_method_has_a_docstring():
    from fleet_rlm import server, testing

    named = {name: getattr(module, name) for module in (fleet_rlm, server, testing) for name in module.__all__}
    for name, kind in list(named.items()):
        for member, value in vars(kind).items() if inspect.isclass(kind) else ():
            is_method = inspect.isroutine(value) or isinstance(value, property)
            if is_method and not member.startswith(("_", "model_", "test_")):  # A test's name describes it.
                named[f"{name}.{member}"] = value
    assert [name for name, value in named.items() if not value.__doc__] == []

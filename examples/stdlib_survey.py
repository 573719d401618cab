"""A `dspy.RLM` surveys the source of Python's standard library, which is far too long for any prompt.

    uv run python examples/stdlib_survey.py

The code runs on Daytona if DAYTONA_API_KEY is set, and otherwise in the offline sandbox. The model is DSPY_LM_MODEL.
With none set, a script stands in for it: the cells are then fixed, but they still compute the answer in the sandbox.
"""

import json
import sys
import sysconfig
import tokenize
from pathlib import Path

import dspy

from fleet_rlm import DaytonaInterpreter, get_delegate_lm_from_env, get_planner_lm_from_env
from fleet_rlm.testing import ScriptedLM


class Survey(dspy.Signature):
    """Find where the standard library defines context managers: functions named `__enter__`, not mentions in text."""

    sources: dict[str, str] = dspy.InputField(desc="the text of each file, by path")
    total: int = dspy.OutputField(desc="how many `__enter__` functions are defined")
    top: dict[str, int] = dspy.OutputField(desc="the three top-level modules or packages with the most, and how many")
    notes: list[str] = dspy.OutputField(desc="for each of those, what its context managers are for, and its docs_url")


def docs_url(module: str) -> str:
    """The address of a top-level module's documentation, for the version of Python that the sources are from."""
    if module not in sys.stdlib_module_names:
        raise LookupError(f"{module!r} is not a top-level module of the standard library")
    return f"https://docs.python.org/{sysconfig.get_python_version()}/library/{module}.html"


def read_standard_library() -> dict[str, str]:
    root = Path(sysconfig.get_path("stdlib"))
    sources = {}
    for top in sorted(root.iterdir()):
        if top.name not in ("site-packages", "dist-packages", "test"):
            for file in [top] if top.suffix == ".py" else sorted(top.rglob("*.py")):
                if "tests" not in (path := file.relative_to(root)).parts:
                    with tokenize.open(file) as text:
                        sources[path.as_posix()] = text.read()
    return sources


SCRIPTED_CELLS = [
    """
candidates = [path for path, text in sources.items() if "__enter__" in text]
print(f"{len(candidates)} of {len(sources)} files mention __enter__")
""",
    """
import ast, collections
counts, classes = collections.Counter(), collections.defaultdict(list)
for path in candidates:
    module = path.split("/")[0].removesuffix(".py")
    for parent in ast.walk(ast.parse(sources[path])):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef) and node.name == "__enter__":
                counts[module] += 1
                if isinstance(parent, ast.ClassDef):
                    classes[module].append(parent.name)
top = dict(counts.most_common(3))
print(f"{counts.total()} definitions; most are in {top}")
""",
    """
prompts = [
    f"In a line, what are these context managers of {module} for? {', '.join(classes[module])}"
    for module in top
]
notes = [f"{reply} {docs_url(module)}" for module, reply in zip(top, llm_query_batched(prompts))]
print(*notes, sep="\\n")
""",
    "SUBMIT(total=counts.total(), top=top, notes=notes)",
]


def main() -> None:
    planner, delegate = get_planner_lm_from_env(), get_delegate_lm_from_env()
    if planner is None:
        print("DSPY_LM_MODEL is not set, so a scripted model stands in.", file=sys.stderr)
        planner = ScriptedLM.cells(*SCRIPTED_CELLS)
        delegate = ScriptedLM(lambda prompt: f"(scripted) {prompt.partition('? ')[2]}.")

    sources = read_standard_library()
    size = sum(map(len, sources.values()))
    print(f"Surveying {len(sources):,} files, {size / 1e6:.1f} MB.", file=sys.stderr)

    rlm = dspy.RLM(Survey, tools=[docs_url], sub_lm=delegate, interpreter_factory=DaytonaInterpreter)
    with dspy.context(lm=planner):
        result = rlm(sources=sources)

    for number, step in enumerate(result.trajectory, 1):
        print(f"\nStep {number}:\n{step['output'].strip()}", file=sys.stderr)
    print(json.dumps({"total": result.total, "top": result.top, "notes": result.notes}, indent=2))


if __name__ == "__main__":
    main()

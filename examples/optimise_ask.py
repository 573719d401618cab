"""`dspy.Refine` retries an answer until its citations hold, and GEPA rewrites the instructions of `ask`.

    uv run python examples/optimise_ask.py

The model is DSPY_LM_MODEL. With none set, a script stands in for it, which errs until it is told how not to. Its scores
show that advice and new instructions reach the model, and nothing about any real model.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import dspy

from fleet_rlm import AskModule, CitationReward, CostReward, MatchReward, generate_tasks, get_planner_lm_from_env
from fleet_rlm.testing import ScriptedLM

ADVICE = "Count lines from 1."
NEW_INSTRUCTIONS = "Read the whole file, and answer with one number and its path:line."
CELL = """
vault = question.split()[6].rstrip("?")
lines = open(files[0]).readlines()[:{limit}]
found = [f"{{line.split()[-1][:-1]}} ({{files[0]}}:{{n}})" for n, line in enumerate(lines, {first}) if vault in line]
SUBMIT(found[0] if found else "It is not there.")
"""


def scripted(prompt: str) -> object:
    if "reward_value" in prompt:  # Refine asks for advice.
        return {"discussion": "The cited line does not exist.", "advice": {"planner": ADVICE}}
    if "new_instruction" in prompt:  # GEPA asks for new instructions.
        return {"new_instruction": NEW_INSTRUCTIONS}
    is_refining = "Cite it." in prompt
    limit = None if is_refining or NEW_INSTRUCTIONS in prompt else 1
    first = 10**6 if is_refining and ADVICE not in prompt else 1
    return {"plan": "Search.", "code": CELL.format(limit=limit, first=first)}


def needle(folder: Path, seed: int) -> dspy.Example:
    dataset = generate_tasks(folder / str(seed), [100_000], seed)
    row = json.loads(dataset.read_text().splitlines()[0])
    paths = [str(dataset.parent / name) for name in row["paths"]]
    return dspy.Example(question=row["question"], paths=paths, answer=row["answer"]).with_inputs("question", "paths")


def optimise(lm: dspy.BaseLM, folder: Path) -> dict[str, object]:
    train, held_out = [needle(folder, 1)], [needle(folder, 2)]
    program = AskModule()

    refine = dspy.Refine(program, N=2, reward_fn=CitationReward(), threshold=1.0)
    refined = refine(question=f"{train[0].question} Cite it.", paths=train[0].paths)

    gepa = dspy.GEPA(MatchReward(), max_metric_calls=4, reflection_minibatch_size=1, reflection_lm=lm)
    better = gepa.compile(program, trainset=train)

    score = dspy.Evaluate(devset=held_out, metric=MatchReward())
    before, after = score(program), score(better)
    return {
        "refined": refined.answer,
        "citations": CitationReward()({}, refined),
        "instructions": better.planner.signature.instructions,
        "before": before.score,
        "after": after.score,
        "thrift": CostReward(max_tokens=50_000)({}, after.results[0][1]),
    }


def main() -> None:
    if (lm := get_planner_lm_from_env()) is None:
        print("DSPY_LM_MODEL is not set, so a scripted model stands in.", file=sys.stderr)
        lm = ScriptedLM(scripted)
    with tempfile.TemporaryDirectory() as folder, dspy.context(lm=lm), contextlib.redirect_stdout(sys.stderr):
        report = optimise(lm, Path(folder))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

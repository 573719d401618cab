"""Long files with questions whose answers are computed as they are written.

Each line comes from a hash of the seed and its number: nothing is held, and `random` may change between Pythons.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path

Draw = Callable[[int | str], int]
"""A 128-bit number, which depends only on the task and the argument."""
Write = Callable[[str], object]

SMALLEST, LARGEST = 10**3, 10**9
_REGIONS = ("east", "west", "nord", "alps", "gulf")
_STATES = ("open", "paid", "sent", "lost")


def _needle(size: int, draw: Draw, write: Write) -> tuple[str, int]:
    def record(number: int) -> tuple[str, int]:
        # An odd multiplier gives each number its own name.
        return f"v{(number * 0x9E3779B1 + offset) % 2**32:08x}", 10**6 + draw(number) % (9 * 10**6)

    offset = draw("offset")
    count = size // len("The code of vault v00000000 is 1000000.\n")
    for number in range(count):
        write("The code of vault {} is {}.\n".format(*record(number)))
    vault, code = record(draw("needle") % count)
    return f"What is the code of vault {vault}?", code


def _count(size: int, draw: Draw, write: Write) -> tuple[str, int]:
    wanted = _REGIONS[draw("region") % 5], _STATES[draw("state") % 4]
    least, found = 300 + draw("least") % 400, 0
    for number in range(size // len("order o00000000 region east state open amount 100\n")):
        value = draw(number)
        region, state, amount = _REGIONS[value % 5], _STATES[value // 5 % 4], 100 + value // 20 % 900
        found += (region, state) == wanted and amount > least
        write(f"order o{number:08d} region {region} state {state} amount {amount}\n")
    return f"How many orders have region {wanted[0]}, state {wanted[1]} and an amount above {least}?", found


def _pairs(size: int, draw: Draw, write: Write) -> tuple[str, int]:
    count, short = size // (2 * len("invoice i00000000 billed 1000\n")), 0
    for number in range(count):
        write(f"invoice i{number:08d} billed {2000 + draw(number) % 7000}\n")
    # A step with no factor in common with the count visits each invoice once, in another order.
    step = next(
        step for step in itertools.count(count // 3 + draw("step") % (count // 3)) if math.gcd(step, count) == 1
    )
    for position in range(count):
        number = (position + 1) * step % count
        value = draw(number)
        sign = {0: -1, 1: 1}.get(value // 7000 % 10, 0)
        short += sign < 0
        write(f"payment i{number:08d} amount {2000 + value % 7000 + sign * (1 + value // 70000 % 900)}\n")
    return "Each invoice has one payment. How many invoices were paid less than was billed?", short


KINDS = {"needle": _needle, "count": _count, "pairs": _pairs}


def generate_tasks(folder: str | Path, sizes: Iterable[int] = (100_000,), seed: int = 0) -> Path:
    """Write a file for each kind of task and each size in bytes. Returns the path of their dataset."""
    sizes = list(dict.fromkeys(sizes))
    if not sizes or not all(isinstance(size, int) and SMALLEST <= size <= LARGEST for size in sizes):
        raise ValueError("Each size must be from 1 KB to 1 GB.")
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for size, (kind, task) in itertools.product(sizes, KINDS.items()):
        name = f"{kind}-{size}"
        with open(folder / f"{name}.txt", "w", encoding="ascii", newline="\n") as file:
            question, answer = task(size, _draws(f"{seed} {name}"), file.write)
        question += " Give that number and no other."
        rows.append({"id": name, "question": question, "paths": [f"{name}.txt"], "answer": answer})
    dataset = folder / "tasks.jsonl"
    dataset.write_bytes("".join(f"{json.dumps(row)}\n" for row in rows).encode())
    return dataset


def _draws(task: str) -> Draw:
    return lambda key: int.from_bytes(hashlib.blake2s(f"{task} {key}".encode(), digest_size=16).digest(), "big")

"""How much the host grows when a cell prints 200 MB.

uv run python benchmarks/flood.py PROVIDER
"""

import sys
from contextlib import nullcontext

from report import emulator_process, peak_growth_mb

from fleet_rlm import DaytonaInterpreter


def main(provider):
    with (
        nullcontext() if provider == "offline" else emulator_process(provider, 0),
        DaytonaInterpreter(provider=provider) as interp,
    ):
        interp.execute("1")

        def flood():
            assert interp.execute("for _ in range(200): print('x' * 10**6)\nprint('end')").endswith("x\nend\n")

        print(f"{provider}: {peak_growth_mb(flood):.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])

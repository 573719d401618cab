"""A `fleet_rlm.RLM` takes a Parquet file, queries it with duckdb, and returns a chart and a CSV.

    uv run python examples/sales_report.py [sales.parquet]

With no file, a sample is made up. The offline sandbox has this environment's packages. On Daytona, or if duckdb is not
installed here, add `--package duckdb --package matplotlib`. The model is DSPY_LM_MODEL. With none set, a script stands
in for it: the cells are then fixed, but they still do the work in the sandbox.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import dspy

from fleet_rlm import RLM, Budget, File, SandboxSpec, get_planner_lm_from_env
from fleet_rlm.testing import ScriptedLM


class Report(dspy.Signature):
    """Total the revenue of each region, largest first. Use duckdb."""

    sales: File = dspy.InputField(desc="a Parquet file with a row for each order")
    chart: File = dspy.OutputField(desc="a bar chart, as PNG")
    totals: File = dspy.OutputField(desc="a CSV file with the columns region and revenue")
    best_region: str = dspy.OutputField()


SCRIPTED_CELLS = [
    """
import duckdb
orders = duckdb.read_parquet(sales)
print(orders.limit(3))
""",
    """
import matplotlib.pyplot as plt
by_region = orders.aggregate("region, sum(revenue) AS revenue").order("revenue DESC")
by_region.write_csv("totals.csv")
regions, revenues = zip(*by_region.fetchall())
plt.bar(regions, revenues)
plt.savefig("chart.png")
plt.close()
""",
    "SUBMIT(chart='chart.png', totals='totals.csv', best_region=regions[0])",
]


def write_sample(path: Path) -> Path:
    import duckdb

    columns = "['north', 'south', 'east'][n % 3 + 1] AS region, n % 50 * (n % 3 + 1) AS revenue"
    duckdb.sql(f"SELECT {columns} FROM range(9000) t(n)").write_parquet(str(path))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Chart the revenue of each region.")
    parser.add_argument("sales", nargs="?", help="a Parquet file with the columns region and revenue")
    parser.add_argument("--package", action="append", default=[], help="install this in the sandbox")
    arguments = parser.parse_args()
    if (lm := get_planner_lm_from_env()) is None:
        print("DSPY_LM_MODEL is not set, so a scripted model stands in.", file=sys.stderr)
        lm = ScriptedLM.cells(*SCRIPTED_CELLS)

    rlm = RLM(Report, lm=lm, budget=Budget(max_calls=20), sandbox_spec=SandboxSpec(packages=arguments.package))
    with tempfile.TemporaryDirectory() as scratch:
        result = rlm(sales=File(arguments.sales or write_sample(Path(scratch, "sales.parquet"))))

    print(f"Best region: {result.best_region}\nChart: {result.chart}\nTotals: {result.totals}")


if __name__ == "__main__":
    main()

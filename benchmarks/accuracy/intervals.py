"""Check that 90 % prediction intervals hold 88 to 92 % of the held-out targets of each large reference table.

Run it as ``python -m benchmarks.accuracy.intervals [TABLE...]``. Every fifth row of the shuffled table is held out.
"""

import sys

import pandas as pd

import dmlx
from benchmarks import workloads

FLIGHT_COLUMNS = ["month", "day", "sched_dep_time", "sched_arr_time", "carrier", "origin", "dest", "distance"]
TABLES = {
    "hotel_rates": ("suite", "hotel_rates.parquet", "avg_price_per_room"),
    "king_county": ("suite", "king_county.parquet", "price"),
    "motor_claims": ("suite", "motor_claims.parquet", "nclaims"),
    "ratings": ("movietweetings", "ratings.parquet", "rating"),
    "flights": ("flights", "", "arr_delay"),
}


def train_and_test(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    folder, file, target = TABLES[name]
    table = dmlx.read_parquet(workloads.reference(folder) / file).filter(f"{target} IS NOT NULL")
    rows = (table.select([*FLIGHT_COLUMNS, target]) if name == "flights" else table).to_pandas()
    rows = rows.sample(frac=1, random_state=0).reset_index(drop=True)
    return rows[rows.index % 5 > 0], rows[::5]


def main(names: list[str]) -> int:
    coverages = []
    for name in names:
        train, test = train_and_test(name)
        target = TABLES[name][2]
        for inner in (dmlx.LinearRegression(), dmlx.GradientBoostingRegressor()):
            model = dmlx.ConformalRegressor(inner).fit(train, target)
            coverage, width = dmlx.evaluate(model, test, target, n_resamples=0).estimates[
                ["coverage", "interval_width"]
            ]
            print(f"{name:14}{type(inner).__name__:27}coverage {coverage:.2%}  width {width:,.6g}", flush=True)
            coverages.append(coverage)
    return 0 if all(0.88 <= coverage <= 0.92 for coverage in coverages) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TABLES)))

"""``python -m benchmarks accuracy`` prints each model's error as a ratio to default CatBoost's, as Markdown."""

import argparse

import numpy as np

from benchmarks.accuracy.models import DMLX_MODELS, PEERS, Measurement, measure_dmlx, measure_peer
from benchmarks.accuracy.tables import halves


def summary(measured: dict[str, Measurement], catboost: dict[str, Measurement]) -> str:
    """Compare a model's measurements with CatBoost's. Both are by the table's name."""
    names = list(measured)
    ours = np.array([measured[name] for name in names])
    theirs = np.array([catboost[name] for name in names])
    ratios = ours[:, 0] / theirs[:, 0]
    _, processor_share, wall_share = ours.sum(axis=0) / theirs.sum(axis=0)
    return (
        f"geometric mean {np.exp(np.log(ratios).mean()):.3f}, worst {ratios.max():.3f} ({names[ratios.argmax()]}), "
        f"wins {(ratios < 1).sum()} of {len(names)}, {processor_share:.3f} of CatBoost's processor time "
        f"and {wall_share:.3f} of its wall time"
    )


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks accuracy", description=__doc__)
    parser.add_argument("--half", choices=["tuning", "held-out"], default="tuning")
    parser.add_argument("--tables", nargs="+", help="only these tables of the half")
    parser.add_argument("--models", default="boosting", help=f"some of {','.join([*DMLX_MODELS, *PEERS])}")
    parser.add_argument("--threads", type=int, default=1, help="of every fit")
    parser.add_argument("--recompute", action="store_true", help="fit the peers again, though their results are kept")
    parser.add_argument("--credits", action="store_true", help="only list the tables and their sources")
    options = parser.parse_args(arguments)
    tables = {table.name: table for table in halves()[options.half]}
    models = [name for name in options.models.split(",") if name != "catboost"]
    if unknown := set(models) - {*DMLX_MODELS, *PEERS} | set(options.tables or ()) - set(tables):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. The tables of this half are {', '.join(tables)}")
    if options.credits:
        print("\n".join(f"- {name}: {table.credit}" for name, table in tables.items()))
        return 0

    print("| Table | Task | CatBoost's error | Processor seconds |" + "".join(f" {m} | Seconds |" for m in models))
    print("|---|---|" + "--:|--:|" * (1 + len(models)))
    catboost = {}
    measured: dict[str, dict[str, Measurement]] = {model: {} for model in models}
    for name in options.tables or tables:
        table = tables[name]
        catboost[name] = measure_peer("catboost", table, options.threads, options.recompute)
        cells = [name, table.task, f"{catboost[name].error:.5g}", f"{catboost[name].processor_seconds:.1f}"]
        for model in models:
            if model in PEERS:
                result = measure_peer(model, table, options.threads, options.recompute)
            else:
                result = measure_dmlx(model, table, options.threads)
            measured[model][name] = result
            cells += [f"{result.error / catboost[name].error:.3f}", f"{result.processor_seconds:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print("", *(f"- {model}: {summary(measured[model], catboost)}" for model in models), sep="\n")
    return 0

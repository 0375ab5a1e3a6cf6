"""``python -m benchmarks [NAME ...]`` runs the benchmarks whose names start so, in that order, and prints Markdown.

``python -m benchmarks sweep`` times shapes that are drawn at random, and ``python -m benchmarks accuracy`` scores the
defaults on real tables. Each has options of its own.
"""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

# These pin OpenBLAS to older kernels, which slows the peers. It reads them when NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

from benchmarks.harness import Benchmark, Result, run_benchmark
from benchmarks.workloads import UnavailableError


def all_benchmarks() -> dict[str, Callable[[], Benchmark]]:
    """Each module of ``suites/`` has `BENCHMARKS`, functions by name that prepare the data and describe the contest."""
    suites = (
        import_module(f"benchmarks.suites.{p.stem}") for p in sorted(Path(__file__).with_name("suites").glob("*.py"))
    )
    return {name: describe for suite in suites for name, describe in suite.BENCHMARKS.items()}


def verdicts(benchmark: Benchmark, results: dict[str, Result]) -> dict[str, bool]:
    """Each target in words, and whether it was met."""
    found = {}
    for target in benchmark.targets:
        value = target.figure(results)
        bounds = " and ".join(f"{sign} {b:g}" for sign, b in (("≥", target.least), ("≤", target.most)) if b is not None)
        found[f"{target.words}: {value:.4g} ({bounds})"] = target.is_met(value)
    return found


def details(benchmark: Benchmark, results: dict[str, Result]) -> str:
    lines = [f"| | Seconds | Peak GB | {benchmark.score_name} |", "|---|--:|--:|--:|"]
    lines += [f"| {name} | {r.seconds:.2f} | {r.peak_bytes / 1e9:.2f} | {r.score:.4f} |" for name, r in results.items()]
    judged = (f"- {words}: {'met' if is_met else 'MISSED'}" for words, is_met in verdicts(benchmark, results).items())
    return "\n".join([*lines, "", *judged])


def table_row(name: str, benchmark: Benchmark, results: dict[str, Result]) -> str:
    times = "<br>".join(
        f"{who}: {found.seconds:.2f} s, {found.peak_bytes / 1e9:.1f} GB" for who, found in results.items()
    )
    judged = "<br>".join(
        words if met else f"**Missed:** {words}" for words, met in verdicts(benchmark, results).items()
    )
    return f"| `{name}`: {benchmark.title} | {times} | {judged} |"


def main() -> int:
    if sys.argv[1:2] in (["sweep"], ["accuracy"]):
        return import_module(f"benchmarks.{sys.argv[1]}.command").main(sys.argv[2:])
    known = all_benchmarks()
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Benchmarks: {', '.join(known)}")
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--repeats", type=int, default=1, help="runs of each contender; the median is shown")
    parser.add_argument("--only", help="run just the contenders whose names start so, and judge no targets")
    parser.add_argument("--table", type=Path, help="write the table of docs/performance.md to this file")
    options = parser.parse_args()
    if not (chosen := dict.fromkeys(name for start in options.names for name in known if name.startswith(start))):
        parser.error(f"choose from {', '.join(known)}")
    all_met, table = True, ["| Benchmark | Time and peak memory | Figures (and their targets) |", "|---|---|---|"]
    for name in chosen:
        try:
            benchmark = known[name]()
            if options.only:
                kept = {key: entry for key, entry in benchmark.contenders.items() if key.startswith(options.only)}
                benchmark = benchmark._replace(contenders=kept, targets=[])
            print(f"\n### {name}: {benchmark.title}\n", flush=True)
            results = run_benchmark(benchmark, options.repeats)
            print(details(benchmark, results), flush=True)
            table.append(table_row(name, benchmark, results))
            all_met &= all(verdicts(benchmark, results).values())
        except Exception as error:  # the others are still worth their hour
            if not isinstance(error, UnavailableError | ModuleNotFoundError):
                traceback.print_exc()
            print(f"\n{name} gave no result: {error}", flush=True)
            table.append(f"| `{name}` | | **No result:** {type(error).__name__} |")
            all_met = False
        if options.table:
            options.table.write_text("\n".join(table) + "\n", encoding="utf-8")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

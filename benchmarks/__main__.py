"""``python -m benchmarks [NAME ...]`` runs the benchmarks whose names start so, and prints Markdown."""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Benchmark, Result, run_benchmark
from benchmarks.workloads import UnavailableError


def all_benchmarks() -> dict[str, Callable[[], Benchmark]]:
    """Each module of ``suites/`` has `BENCHMARKS`, functions by name that prepare the data and describe the contest."""
    suites = (
        import_module(f"benchmarks.suites.{p.stem}") for p in sorted(Path(__file__).with_name("suites").glob("*.py"))
    )
    return {name: describe for suite in suites for name, describe in suite.BENCHMARKS.items()}


def report(benchmark: Benchmark, results: dict[str, Result]) -> bool:
    """Print one benchmark, and say whether it met its targets."""
    ours = next(iter(results.values())).seconds
    print(f"| | Seconds | × first | Peak GB | {benchmark.score_name} |\n|---|--:|--:|--:|--:|")
    for name, found in results.items():
        figures = f"{found.seconds:.2f} | {found.seconds / ours:.1f} | {found.peak_bytes / 1e9:.2f} | {found.score:.4f}"
        print(f"| {name} | {figures} |")
    print()
    values = [target.figure(results) for target in benchmark.targets]
    for target, value in zip(benchmark.targets, values, strict=True):
        bounds = " and ".join(f"{sign} {b:g}" for sign, b in (("≥", target.least), ("≤", target.most)) if b is not None)
        print(f"- {target.words}: {value:.3g} (target {bounds}): {'met' if target.is_met(value) else 'MISSED'}")
    return all(target.is_met(value) for target, value in zip(benchmark.targets, values, strict=True))


def main() -> int:
    known = all_benchmarks()
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Benchmarks: {', '.join(known)}")
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--repeats", type=int, default=1, help="runs of each contender; the median is shown")
    parser.add_argument("--only", help="run just the contenders whose names start so, and judge no targets")
    options = parser.parse_args()
    if not (chosen := [name for name in known if name.startswith(tuple(options.names))]):
        parser.error(f"choose from {', '.join(known)}")
    all_met = True
    for name in chosen:
        try:
            benchmark = known[name]()
            if options.only:
                kept = {key: entry for key, entry in benchmark.contenders.items() if key.startswith(options.only)}
                benchmark = benchmark._replace(contenders=kept, targets=[])
            print(f"\n### {name}: {benchmark.title}\n", flush=True)
            all_met &= report(benchmark, run_benchmark(benchmark, options.repeats))
        except (UnavailableError, ModuleNotFoundError) as error:
            print(f"\n{name} was not run: {error}")
            all_met = False
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

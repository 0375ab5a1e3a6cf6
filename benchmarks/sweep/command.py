"""Time dmlx beside its peers on shapes drawn at random. A ratio is the fastest peer's time over dmlx's."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import CORES
from benchmarks.sweep import results
from benchmarks.sweep.cases import FAMILIES, INTERFACES, NUMBERS_A_FAMILY, Case, case_numbers, draw_case
from benchmarks.sweep.estimators import OURS, peers_of
from benchmarks.sweep.results import Outcome, Timing
from benchmarks.sweep.tables import write_tables
from benchmarks.sweep.timing import OUR_LIMIT, Contest, Stopwatch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks sweep", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="NAME", help=", ".join(FAMILIES))
    add("--interface", nargs="+", choices=INTERFACES, default=list(INTERFACES), help="keep the cases that drew these")
    add("--case", nargs="+", type=int, metavar="N", help="run these cases, which depend only on the seed and the size")
    add("--cases", type=int, metavar="N", help="cases for each family, in place of its own 2 to 7")
    add("--size", type=float, default=1.0, help="scales the work that a case may take")
    add("--list", action="store_true", help="print the cases, and run nothing")
    add("--only", metavar="NAME", help="run one contender, such as dmlx, in this process, for a profiler")
    add("--one-thread", action="store_true", help="compare processor times on one thread, whatever the interface")
    add("--peers-from", nargs="+", type=Path, default=[], metavar="FILE", help="reuse the peers' saved times")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--load", nargs="+", type=Path, metavar="FILE", help="report saved results, and run nothing")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios as SVG")
    return parser


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    n_numbers = len(FAMILIES) * NUMBERS_A_FAMILY
    if options.seed < 0 or options.size <= 0:
        parser.error("--seed must not be negative, and --size must be positive")
    if options.cases is not None and not 1 <= options.cases <= NUMBERS_A_FAMILY:
        parser.error(f"--cases must be from 1 to {NUMBERS_A_FAMILY}")
    if not all(0 <= number < n_numbers for number in options.case or []):
        parser.error(f"--case must be from 0 to {n_numbers - 1}")
    if options.only and (options.json or options.chart or options.load or options.peers_from):
        parser.error("--only gives no ratios, so it takes none of --json, --chart, --load and --peers-from")


def _chosen_cases(options: argparse.Namespace) -> list[Case]:
    """Return the cases in the order of their interfaces, so that one cluster serves all that need it."""
    numbers = options.case or case_numbers(options.family, options.cases)
    cases = [draw_case(options.seed, number, options.size) for number in numbers]
    kept = [case for case in cases if case.family in options.family and case.interface in options.interface]
    return sorted(kept, key=lambda case: list(INTERFACES).index(case.interface))


@contextmanager
def _data_of(case: Case) -> Iterator[Path]:
    workloads.ROOT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sweep-", dir=workloads.ROOT.resolve()) as folder:
        write_tables(case, Path(folder))
        yield Path(folder)


def _run_alone(cases: list[Case], name: str, one_thread: bool) -> int:
    timings = []
    with closing(Stopwatch(one_thread)) as stopwatch:
        for case in cases:
            if name in (OURS, *peers_of(case)):
                with _data_of(case) as folder:
                    timings.append(stopwatch.measure(case, name, folder, 10 * OUR_LIMIT))
                print(f"{case.number}: {case}\n    {name}: {timings[-1]}", flush=True)
            else:
                print(f"{case.number} has only {', '.join([OURS, *peers_of(case)])}")
    return 0 if timings and all(timing.score is not None for timing in timings) else 1


def _run(cases: list[Case], earlier: list[Outcome], options: argparse.Namespace) -> list[Outcome]:
    outcomes = []
    with closing(Contest(options.one_thread, options.size)) as contest:
        for case in cases:
            print(f"{case.number}: {case}", file=sys.stderr, flush=True)
            known = next((outcome.timings for outcome in earlier if outcome.case == case), {})
            try:
                with _data_of(case) as folder:
                    outcome = contest.run(case, folder, known)
            except Exception as error:  # in making the data, since a side reports its own errors
                outcome = Outcome(case, {OURS: Timing(error=repr(error))})
            outcomes.append(outcome)
            timings = "; ".join(f"{name}: {timing}" for name, timing in outcome.timings.items())
            print(f"    {timings}", file=sys.stderr, flush=True)
            if options.json:
                results.save(outcomes, options.json, options.one_thread)
    return outcomes


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    _check(parser, options)
    if not (cases := _chosen_cases(options)) and not options.load:
        parser.error("no case passes these filters")
    if options.list:
        print("\n".join(f"{case.number}: {case}" for case in sorted(cases, key=lambda case: case.number)))
        return 0
    if hasattr(os, "sched_setaffinity") and not options.one_thread:  # every process that is started inherits this
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    if options.only:
        return _run_alone(cases, options.only, options.one_thread)
    try:
        saved = results.load(options.load or options.peers_from, options.one_thread)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    outcomes = saved if options.load else _run(cases, saved, options)
    print(f"\n{results.case_table(outcomes)}\n\n{results.family_table(outcomes)}")
    if options.chart:
        from benchmarks.sweep.chart import write_chart

        write_chart(outcomes, options.chart)
    return 0 if all(results.meets_targets(*family) for family in results.by_family(outcomes).items()) else 1

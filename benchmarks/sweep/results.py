"""Judging a case's timings, and the sweep's tables and JSON file."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.sweep.cases import FAMILIES, Case, Shape
from benchmarks.sweep.estimators import OURS

TOLERANCE = 0.01  # a peer counts if its score is at most this far below ours
CLEARLY_WORSE = 0.03
LEAST_RATIO = 1.0


@dataclass(frozen=True)
class Timing:
    """A finished job has seconds and a score, a stopped one only its limit in seconds, and a failed one an error."""

    seconds: float | None = None
    score: float | None = None
    error: str | None = None

    def __str__(self) -> str:
        if self.seconds is None:
            return f"failed ({self.error})"
        return f"over {self.seconds:.3g} s" if self.score is None else f"{self.seconds:.3g} s (score {self.score:.3f})"


@dataclass(frozen=True)
class Outcome:
    case: Case
    timings: dict[str, Timing]

    @property
    def ours(self) -> Timing:
        return self.timings[OURS]

    @property
    def finished_peers(self) -> dict[str, Timing]:
        return {name: timing for name, timing in self.timings.items() if name != OURS and timing.score is not None}

    def peers_as_good_as(self, score: float) -> dict[str, Timing]:
        """All peers count where no fit is timed, since a lower score then saves them no work."""
        case = self.case
        if not FAMILIES[case.family].is_scored or case.family == "predict" or case.task == "importance":
            return self.finished_peers
        return {name: timing for name, timing in self.finished_peers.items() if timing.score >= score - TOLERANCE}

    @property
    def rival(self) -> str | None:
        """The fastest peer that scores as well as dmlx or, if none does, as well as the best peer.

        If every peer was stopped, it is the one that was stopped soonest, and the ratio is a lower bound.
        """
        if self.ours.score is None:
            return None
        if scores := [timing.score for timing in self.finished_peers.values()]:
            peers = self.peers_as_good_as(min(self.ours.score, max(scores)))
        else:
            peers = {name: timing for name, timing in self.timings.items() if name != OURS and timing.seconds}
        return min(peers, key=lambda name: peers[name].seconds, default=None)

    @property
    def ratio(self) -> float | None:
        return self.timings[self.rival].seconds / self.ours.seconds if self.rival else None

    @property
    def flag(self) -> str:
        """What is wrong with the case, other than its speed."""
        if self.ours.score is None:
            return f"dmlx: {self.ours}"
        if self.rival is None:
            return "no peer gave a result"
        for name, timing in self.finished_peers.items():
            gap = timing.score - self.ours.score
            if (gap if FAMILIES[self.case.family].is_scored else abs(gap)) > CLEARLY_WORSE:
                return f"dmlx scores {self.ours.score:.3f}, and {name} {timing.score:.3f}"
        return ""


def case_table(outcomes: list[Outcome]) -> str:
    lines = ["| Ratio | Case | Job | dmlx, s | Peer, s | Peer | Notes |", "|--:|--:|---|--:|--:|---|---|"]
    for outcome in sorted(outcomes, key=lambda outcome: outcome.ratio or 0):
        ratio, times = "", " | | "
        if outcome.rival:
            peer = outcome.timings[outcome.rival]
            ratio = f"{'over ' if peer.score is None else ''}{outcome.ratio:.3g}"
            times = f"{outcome.ours.seconds:.3g} | {peer.seconds:.3g} | {outcome.rival}"
        case = outcome.case
        failures = [f"{name} failed" for name, timing in outcome.timings.items() if name != OURS and timing.error]
        notes = "; ".join(filter(None, [outcome.flag, *failures]))
        lines.append(f"| {ratio} | {case.seed}/{case.number} | {case} | {times} | {notes} |")
    return "\n".join(lines)


def by_family(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    groups = {name: [outcome for outcome in outcomes if outcome.case.family == name] for name in FAMILIES}
    return {name: group for name, group in groups.items() if group}


def ratios_of(outcomes: list[Outcome]) -> list[float]:
    return [outcome.ratio for outcome in outcomes if outcome.ratio]


def meets_targets(family: str, outcomes: list[Outcome]) -> bool:
    if any(outcome.flag for outcome in outcomes):
        return False
    ratios = ratios_of(outcomes)
    return min(ratios) >= LEAST_RATIO and statistics.geometric_mean(ratios) >= FAMILIES[family].target


def family_table(outcomes: list[Outcome]) -> str:
    def figures(group: list[Outcome]) -> str:
        ratios = ratios_of(group)
        spread = [f"{figure(ratios):.3g}" if ratios else "" for figure in (statistics.geometric_mean, min, max)]
        return " | ".join([str(len(group)), *spread, str(sum(bool(outcome.flag) for outcome in group))])

    lines = ["| Family | Cases | Geometric mean | Least | Most | Flagged | Target |", "|---|--:|--:|--:|--:|--:|---|"]
    for name, group in by_family(outcomes).items():
        verdict = "met" if meets_targets(name, group) else "MISSED"
        lines.append(f"| {name} | {figures(group)} | {FAMILIES[name].target:g}, none below 1: {verdict} |")
    return "\n".join([*lines, f"| all | {figures(outcomes)} | |"])


def save(outcomes: list[Outcome], path: Path, one_thread: bool) -> None:
    entries = [asdict(outcome) | {"ratio": outcome.ratio, "flag": outcome.flag} for outcome in outcomes]
    path.write_text(json.dumps({"one_thread": one_thread, "outcomes": entries}, indent=1) + "\n")


def load(paths: Iterable[Path], one_thread: bool) -> list[Outcome]:
    """Read saved outcomes. Processor times on one thread cannot be mixed with wall times on two."""
    outcomes = []
    for path in paths:
        saved = json.loads(path.read_text())
        if saved["one_thread"] != one_thread:
            raise ValueError(f"{path} was measured {'with' if saved['one_thread'] else 'without'} --one-thread")
        for entry in saved["outcomes"]:
            case = Case(**entry["case"] | {"shape": Shape(**entry["case"]["shape"])})
            outcomes.append(Outcome(case, {name: Timing(**timing) for name, timing in entry["timings"].items()}))
    return outcomes

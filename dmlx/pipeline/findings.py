"""What a run found, and how the terminal and the report show it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from dmlx.evaluation.comparison import Comparison, kind_of
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.evaluation.results import Result, percent
from dmlx.pipeline.preparing import Run
from dmlx.plots.exhibits import Exhibit, Lines, Listing
from dmlx.report.page import Report, Section
from dmlx.report.text import as_listing, score_table

_MOST_CANDIDATES_PRINTED = 10


class Outcome(NamedTuple):
    """Of one model."""

    validation: CrossValidation | None  # None if the model has no score
    exhibits: list[Exhibit]  # of the fit on all rows
    candidates: pd.DataFrame | None  # of a search on all rows
    diagnostics: dict[str, Result]
    seconds: dict[str, float]


@dataclass(frozen=True)
class Findings:
    run: Run
    outcomes: dict[str, Outcome]
    bootstraps: dict[str, Result]

    @property
    def validations(self) -> dict[str, CrossValidation]:
        return {name: outcome.validation for name, outcome in self.outcomes.items() if outcome.validation}

    @property
    def summaries(self) -> dict[str, pd.DataFrame]:
        return {name: validation.summary for name, validation in self.validations.items()}

    @property
    def comparisons(self) -> list[Comparison]:
        """One for each kind of model that the run has several of."""
        kinds: dict[str, dict[str, CrossValidation]] = defaultdict(dict)
        for name, validation in self.validations.items():
            kinds[kind_of(self.run.models[name].model)][name] = validation
        has_intervals = self.run.file.spec.evaluate.n_resamples > 0
        return [Comparison(results) for results in kinds.values() if len(results) > 1 and has_intervals]

    def tables(self) -> list[Listing]:
        """What the terminal prints."""
        shown, validations = [], self.validations
        if validations:
            title = f"{self.run.file.name}: {next(iter(validations.values())).title}"
            shown += [Listing(title, score_table(self.summaries)), *map(_differences, self.comparisons)]
        if counts := [(name, *pair) for name, found in validations.items() for pair in found.counts.items()]:
            shown.append(
                Listing("Counted while scoring, all folds", pd.DataFrame(counts, columns=["model", "of", "count"]))
            )
        for name, outcome in self.outcomes.items():
            if (candidates := outcome.candidates) is not None:
                best = candidates[(candidates["rank"] <= _MOST_CANDIDATES_PRINTED) | (candidates["note"] != "")]
                shown.append(
                    Listing(
                        f"{name}: the search's candidates. Its fair score is the one above.",
                        best.replace({None: "None"}),
                    )
                )
            shown += [_listing(f"{name}: {found.title}", found) for found in outcome.diagnostics.values()]
        return shown + [_listing(f"{name}. {found.title}", found) for name, found in self.bootstraps.items()]

    def report(self) -> Report:
        sections = []
        compared = [exhibit for found in self.comparisons for exhibit in (_differences(found), *found.exhibits())]
        if compared := [*compared, *_overlays({name: found.exhibits for name, found in self.outcomes.items()})]:
            note = "Models share their folds and resamples. One is called better only if the interval excludes 0."
            sections.append(Section("The models together", note, compared))
        sections += [self._model_section(name, outcome) for name, outcome in self.outcomes.items()]
        for name, found in self.bootstraps.items():
            sections.append(Section(name, found.title, [_listing("Estimates", found), *found.exhibits()]))
        return Report(self.run.file.name, self._lead(), self.summaries, sections)

    def _model_section(self, name: str, outcome: Outcome) -> Section:
        shown = [*(outcome.validation.exhibits() if outcome.validation else ()), *outcome.exhibits]
        for found in outcome.diagnostics.values():
            shown += [*found.exhibits(), _listing(found.title, found)]
        return Section(name, " ".join(repr(self.run.models[name].given).split()), shown)

    def _lead(self) -> str:
        run, spec = self.run, self.run.file.spec
        if not (validations := list(self.validations.values())):
            return f"The table has {len(run.table):,} rows."
        what = "Learning" if spec.data.target is None else f"Predicting {spec.data.target}"
        lead = (
            f"{what} from {len(run.features):,} features of {len(run.table):,} rows. "
            f"Scores are over {validations[0].n_folds:,} folds, each scored by a model that did not see it."
        )
        if spec.evaluate.n_resamples:
            lead += (
                f" Low and high bound a {percent(spec.evaluate.confidence_level)} bootstrap interval, which covers the "
                "sampling of the scored rows but not the refitting of the models."
            )
        if any(outcome.candidates is not None for outcome in self.outcomes.values()):
            lead += " A search is run again inside each fold, so its score here is fair."
        return lead


def _listing(title: str, result: Result) -> Listing:
    return Listing(title, as_listing(result.summary))


def _differences(comparison: Comparison) -> Listing:
    best = comparison.best
    differences = comparison.against(best).droplevel("against").drop(columns="std", errors="ignore")
    return Listing(f"Each model less {best}, paired", as_listing(differences))


def _overlays(exhibits: dict[str, list[Exhibit]]) -> list[Lines]:
    """One chart for each title under which several models have curves."""
    by_title: dict[str, dict[str, Lines]] = defaultdict(dict)
    for name, own in exhibits.items():
        for chart in own:
            if isinstance(chart, Lines):
                by_title[chart.title][name] = chart
    return [_overlay(charts) for charts in by_title.values() if len(charts) > 1]


def _overlay(charts: dict[str, Lines]) -> Lines:
    curves = {
        f"{model}, {name}" if len(chart.curves) > 1 else model: curve
        for model, chart in charts.items()
        for name, curve in chart.curves.items()
    }
    return replace(
        next(iter(charts.values())),
        curves=curves,
        x_label=" or ".join(dict.fromkeys(chart.x_label for chart in charts.values())),
        y_label=" or ".join(dict.fromkeys(chart.y_label for chart in charts.values())),
    )

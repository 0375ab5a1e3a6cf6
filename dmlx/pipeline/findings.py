"""A run's results, and how the terminal and the report show them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from dmlx import engine
from dmlx.errors import DmlxError
from dmlx.evaluation.comparison import Comparison, kind_of
from dmlx.evaluation.cross_validation import CrossValidation
from dmlx.evaluation.results import Result, percent
from dmlx.evaluation.scorer import predicted_quantile
from dmlx.models.table_steps import HistoryStep, match_sentence
from dmlx.pipeline.advice.survey import Concern
from dmlx.pipeline.estimators import summary_of
from dmlx.pipeline.preparation import Run
from dmlx.plots.specs import ChartSpec, Coloured, Listing
from dmlx.report import sections
from dmlx.report.page import Report, Section
from dmlx.report.text import as_listing, joined, score_table
from dmlx.report.usefulness import ModelTraits, Usefulness
from dmlx.report.verdict import Conclusion, Standing, Verdict

_MAX_CANDIDATES_PRINTED = 10
_MAX_COLUMNS_PROFILED = 100
_MAX_LEAKS_EXPLAINED = 10
_LEAK_ADVICE = (
    "A column that is not known at the time of prediction makes every score too good: drop it, and run again. If it "
    "is known by then, the scores stand."
)
_HISTORY_ADVICE = (
    "The rows have histories, but these folds also train on later rows, so the scores may be too good. "
    "A TimeSeriesSplit in evaluate.cv avoids that."
)
_PAIRING_NOTE = (
    "Models share their folds and resamples, so a difference can be clear even where their own intervals overlap. One "
    "is called better only if the difference's interval excludes 0."
)


class ModelOutcome(NamedTuple):
    """The results of one model."""

    validation: CrossValidation | None  # None if the model has no score
    report_items: list[ChartSpec]  # of the fit on all rows
    candidates: pd.DataFrame | None  # of a search on all rows
    diagnostics: dict[str, Result]
    seconds: dict[str, float]
    traits: ModelTraits
    sections: Sequence[Section] = ()  # that the report shows after the scores, and does not fold


def profile_of(run: Run) -> pd.DataFrame | None:
    """Describe the first columns that the run reads, in one pass. Return None if one is past a profile's limits."""
    tables = [setup.inputs.table for setup in run.models.values()]
    arguments = [value for spec in run.file.spec.bootstrap.values() for value in _names_in(spec.model_dump())]
    features = run.features if tables or run.file.spec.data.save else []  # a model's table has an embedding's elements
    used = [run.file.spec.data.target, *features, *(name for table in tables for name in table.columns), *arguments]
    known = set(run.table.columns)
    names = [name for name in dict.fromkeys(used) if name in known][:_MAX_COLUMNS_PROFILED]
    # A model's table is preferred, since it may be cached already.
    table = next(table for table in [*tables, run.table] if set(names) <= set(table.columns))
    try:
        with engine.span("describe the data"):
            return table.select(names).describe()
    except DmlxError:
        return None


def _names_in(options: dict[str, Any]) -> list[str]:
    lists = (value if isinstance(value, list) else [value] for value in options.values())
    return [name for names in lists for name in names if isinstance(name, str)]


@dataclass(frozen=True)
class RunFindings:
    """All the results of a run."""

    run: Run
    outcomes: dict[str, ModelOutcome]
    bootstraps: dict[str, Result]
    profile: pd.DataFrame | None  # from `profile_of`
    leaks: Sequence[Concern] = ()

    @property
    def validations(self) -> dict[str, CrossValidation]:
        return {name: outcome.validation for name, outcome in self.outcomes.items() if outcome.validation}

    @property
    def summaries(self) -> dict[str, pd.DataFrame]:
        return {name: validation.summary for name, validation in self.validations.items()}

    @cached_property
    def verdict(self) -> Verdict:
        """Which model won. Models are compared if they are of one kind and have the same first metric."""
        kinds: dict[tuple[str, str], dict[str, CrossValidation]] = defaultdict(dict)
        for name, validation in self.validations.items():
            kinds[kind_of(self.run.models[name].model), validation.names[0]][name] = validation
        entries = self.run.file.spec.bootstrap
        estimates = {name: (result.summary, entries[name].confidence_level) for name, result in self.bootstraps.items()}
        standings = [Standing(results, self._quantiles_of(results)) for results in kinds.values()]
        return Verdict(standings, estimates, self._leaking_columns, bool(self.outcomes))

    @cached_property
    def usefulness(self) -> dict[str, Usefulness]:
        """What each model that has a score would do in use."""
        target = self.run.file.spec.data.target or ""
        return {
            name: Usefulness(name, target, validation, self.outcomes[name].traits)
            for name, validation in self.validations.items()
        }

    @cached_property
    def in_use(self) -> dict[str, list[Conclusion]]:
        """That in words: all of it for the best model of each kind, and for the others any threshold that was set."""
        leaders = [standing.leader for standing in self.verdict.standings]
        conclusions = {name: self.usefulness[name].conclusions() for name in leaders}
        for name, usefulness in self.usefulness.items():
            if name not in leaders and usefulness.traits.rule is not None and usefulness.outcomes is not None:
                conclusions[name] = [usefulness.outcomes.conclusion(usefulness.target)]
        return {name: parts for name, parts in conclusions.items() if parts}

    @cached_property
    def _colours(self) -> dict[str, int]:
        """Each model's position in the palette. It follows the file, so it stays when the ranking changes."""
        return {name: position for position, name in enumerate(self.outcomes)}

    def _quantiles_of(self, names: Iterable[str]) -> dict[str, float]:
        levels = {name: predicted_quantile(self.run.models[name].model) for name in names}
        return {name: level for name, level in levels.items() if level is not None}

    @property
    def _leaking_columns(self) -> list[str]:
        return list(dict.fromkeys(leak.column for leak in self.leaks))

    @property
    def warnings(self) -> list[Conclusion]:
        """What a reader must know before any score: the features that may give the target away."""
        if not self.leaks:
            return []
        reasons = [f"{leak.column!r}: {leak.reason}" for leak in self.leaks[:_MAX_LEAKS_EXPLAINED]]
        reasons = reasons if len(self.leaks) > 1 else [self.leaks[0].reason]
        return [Conclusion(f"Suspected leak: {joined(map(repr, self._leaking_columns))}.", [*reasons, _LEAK_ADVICE])]

    def preamble(self) -> list[str]:
        """Return the lines that the terminal prints before the tables: suspected leaks, and the kind of folds."""
        return [*(warning.text for warning in self.warnings), *self._folds()]

    def _folds(self) -> list[str]:
        """Return a sentence for each kind of folds. A classifier and a regressor get different ones."""
        models = defaultdict(list)
        for name, validation in self.validations.items():
            models[validation.folds_description].append(name)
        sentences = [f"Scores of {joined(names)} are from {description}." for description, names in models.items()]
        sentences = [f"Scores are from {next(iter(models))}."] if len(models) == 1 else sentences
        steps = (applied.step for table in self.run.tables.by_place.values() for applied in table.steps)
        has_history = any(isinstance(step, HistoryStep) for step in steps)
        is_in_time = all(validation.is_in_time for validation in self.validations.values())
        return [*sentences, _HISTORY_ADVICE] if has_history and not is_in_time else sentences

    @property
    def comparisons(self) -> list[Comparison]:
        return [Comparison(standing.results) for standing in self._compared_standings]

    @property
    def _compared_standings(self) -> list[Standing]:
        """The standings that have several models, and intervals to compare them with."""
        has_intervals = self.run.file.spec.evaluate.n_resamples > 0
        return [standing for standing in self.verdict.standings if standing.leads and has_intervals]

    def tables(self) -> list[Listing]:
        """Return the tables that the terminal prints."""
        shown = []
        validations = self.validations
        if validations:
            title = f"{self.run.file.name}: {next(iter(validations.values())).title}"
            shown += [Listing(title, score_table(self.summaries)), *map(_differences, self._compared_standings)]
        counts = [(name, *pair) for name, validation in validations.items() for pair in validation.counts.items()]
        if counts:
            frame = pd.DataFrame(counts, columns=["model", "of", "count"])
            shown.append(Listing("Counted while scoring, all folds", frame))
        for name, outcome in self.outcomes.items():
            candidates = outcome.candidates
            if candidates is not None:
                best = candidates[(candidates["rank"] <= _MAX_CANDIDATES_PRINTED) | (candidates["note"] != "")]
                title = f"{name}: the search's candidates. Its fair score is the one above."
                nones = {column: {None: "None"} for column, kind in best.dtypes.items() if kind == "object"}
                shown.append(Listing(title, best.replace(nones)))
            shown += [_listing(f"{name}: {result.title}", result) for result in outcome.diagnostics.values()]
        return shown + [_listing(f"{name}. {result.title}", result) for name, result in self.bootstraps.items()]

    def report(self, record: Mapping[str, Any]) -> Report:
        """Return the contents of the HTML report. `record` is what ``run.json`` holds."""
        scoring = {name: validation.report_items() for name, validation in self.validations.items()}
        # A backtest's first chart, its score in each period, belongs with the scores.
        by_period = {
            name: [scoring[name].pop(0)] for name, result in self.validations.items() if result.periods is not None
        }
        scores: list[Any] = [
            *map(sections.scoreboard, self.verdict.standings),
            *sections.overlays(by_period, self._colours, 1),
        ]
        together = [
            *map(_differences, self._compared_standings),
            *(chart for standing in self._compared_standings for chart in standing.distribution()),
            *sections.scoring_overlays(scoring, self._colours),
            *sections.overlays({name: outcome.report_items for name, outcome in self.outcomes.items()}, self._colours),
        ]
        ranked = [name for standing in self.verdict.standings for name in standing.scores.index]
        shown = [
            *map(self._use_section, self.in_use),
            Section("Scores", self._method(), scores),
            *(section for outcome in self.outcomes.values() for section in outcome.sections),
            Section("The models together", _PAIRING_NOTE if self._compared_standings else "", together),
            self._data_section(),
            *(self._model_section(name, scoring.get(name, [])) for name in dict.fromkeys([*ranked, *self.outcomes])),
            *(
                Section(name, result.title, [*result.report_items(), _listing("Estimates", result)])
                for name, result in self.bootstraps.items()
            ),
            sections.reproduction(record),
        ]
        subject = " ".join([self._subject(), *self._folds()])
        filled = [section for section in shown if section.report_items or section.conclusions]
        answers = list(map(self._coloured, self.verdict.answers))
        return Report(self.run.file.name, subject, answers, filled, self.warnings)

    def _coloured(self, answer: Conclusion) -> Conclusion:
        """Return an answer with each row of its charts, which is a model, in that model's colour."""
        charts = [replace(item, colours=self._colours) for item in answer.report_items if isinstance(item, Coloured)]
        return answer._replace(report_items=charts)

    def _use_section(self, name: str) -> Section:
        validation = self.validations[name]
        note = "Counts and shares are from held-out rows, which a model had not seen when it predicted them."
        note += " Each row counts by its weight." if validation.is_weighted else ""
        if validation.shown_class is not None and validation.scorer.task.positive is None:
            note += " No positive class was chosen: set data.pos_label to change the one that is used here."
        if name in (standing.leader for standing in self.verdict.standings if standing.leads and not standing.winner):
            note = f"{name} has the best score, though it is no clear winner. {note}"
        return Section(f"Using {name}", note, [], self.in_use[name], self._colours[name])

    def _data_section(self) -> Section:
        run = self.run
        data = run.file.spec.data
        facts: dict[str, Any] = {"rows": len(run.table), "kept where": data.filter, **data.roles}
        facts |= {"features": len(run.features) if run.models else None}
        facts |= {f"{name} is": expression for name, expression in data.derive.items()}
        section = sections.data_section(facts, self.profile, list(self.validations.values()))
        return Section(section.title, section.note, [*section.report_items, *self._step_listings()])

    def _step_listings(self) -> list[Listing]:
        """Return the steps of all the tables, with each join's rows that found no match."""
        rows = []
        for place, table in self.run.tables.by_place.items():
            for applied in table.steps:
                remark = "" if applied.joined_table is None else match_sentence(applied.match_count())
                rows.append((place[-1], str(applied.step), remark))
        unmatched = "unmatched rows, before the last filter" if self.run.file.spec.data.filter else "unmatched rows"
        frame = pd.DataFrame(rows, columns=["table", "step", unmatched])
        return [Listing("How the table was prepared", frame)] if rows else []

    def _model_section(self, name: str, scoring: list[ChartSpec]) -> Section:
        shown = [*scoring, *self.outcomes[name].report_items]
        for result in self.outcomes[name].diagnostics.values():
            shown += [*result.report_items(), _listing(result.title, result)]
        note = summary_of(self.run.models[name].given)
        return Section(f"Details of {name}", note, shown, colour=self._colours[name], is_folded=True)

    def _subject(self) -> str:
        run = self.run
        target = run.file.spec.data.target
        if not run.models:
            return f"{'Estimates from' if run.statistics else 'A table of'} {len(run.table):,} rows."
        what = "Learning" if target is None else f"Predicting {target}"
        return f"{what} from {len(run.features):,} feature{'s' * (len(run.features) != 1)} of {len(run.table):,} rows."

    def _method(self) -> str:
        """Return a paragraph that says how the scores and their intervals were computed."""
        validations = list(self.validations.values())
        if not validations:
            return ""
        evaluate = self.run.file.spec.evaluate
        level = percent(evaluate.confidence_level)
        in_time = any(validation.is_in_time for validation in validations)
        trained_on = "saw only earlier rows" if in_time else "did not see it"
        has_folds = any(validation.n_folds > 1 for validation in validations)
        sentences = [*self._folds(), *([f"Each fold is scored by a model that {trained_on}."] if has_folds else [])]
        if evaluate.n_resamples and in_time:
            sentences.append(
                f"Intervals are {level} t intervals over the periods' scores, so they reflect the variation between "
                "periods. None is narrower than the bootstrap interval of the scored rows."
            )
        elif evaluate.n_resamples:
            sentences.append(
                f"Intervals are {level} bootstrap intervals, which cover the sampling of the scored rows but not the "
                "refitting of the models."
            )
        if has_folds and any(outcome.candidates is not None for outcome in self.outcomes.values()):
            sentences.append("A search is run again inside each fold, so its score here is fair.")
        tasks = [validation.scorer.task for validation in validations]
        if any(task.shape.size == 2 and task.positive is None for task in tasks):
            sentences.append("No class is the positive one, so each chart names its own. Set data.pos_label.")
        return " ".join(sentences)


def _listing(title: str, result: Result) -> Listing:
    return Listing(title, as_listing(result.summary))


def _differences(standing: Standing) -> Listing:
    """Return each model's paired difference from the best one."""
    differences = Comparison(standing.results).against(standing.leader).droplevel("against")
    title = f"Difference from the best model ({standing.leader})"
    return Listing(title, as_listing(differences.drop(columns="std", errors="ignore")))

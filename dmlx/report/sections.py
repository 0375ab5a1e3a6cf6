"""The parts of a report that are about no one model: the scores, shared curves, the data, and how to run it again."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from io import StringIO
from typing import Any

import pandas as pd
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from dmlx.evaluation.scoring import Scores
from dmlx.plots.specs import Bars, ChartSpec, Facts, Lines, Listing
from dmlx.report.page import Code, Scoreboard, Section
from dmlx.report.text import as_text, flattened
from dmlx.report.verdict import Standing
from dmlx.text import printable

_MAX_SCORE_COLUMNS = 8
_FIRST_FOLD = "fold 1"


def scoreboard(standing: Standing) -> Scoreboard:
    """Return the table of scores. Models are rows, the best first, unless there are too many scores to fit across."""
    summaries = {name: standing.results[name].summary for name in standing.scores.index}
    headings = {}
    rows: dict[str, dict[str, tuple[str, str]]] = {name: {} for name in summaries}
    for name, summary in summaries.items():
        for metric, row in zip(summary.index, summary.to_dict("records"), strict=True):
            is_greater = standing.results[name].greater_is_better[metric]
            label = row.get("class")
            about = "" if label is None or metric.endswith("]") else f"class {label}, "
            headings[metric] = (metric, f"{about}{'higher' if is_greater else 'lower'} is better")
            interval = f"{as_text(row['low'])} to {as_text(row['high'])}" if "low" in row else ""
            left_out = f", {row['undefined']:,} resamples undefined" if row.get("undefined") else ""
            rows[name][metric] = (as_text(row["mean"]), interval + left_out)
    grid = [[("", ""), *headings.values()]]
    for name, cells in rows.items():
        remark = "winner" if name == standing.winner else ""
        grid.append([(name, remark), *(cells.get(key, ("", "")) for key in headings)])
    if len(headings) > max(_MAX_SCORE_COLUMNS, len(rows)):
        grid = [list(column) for column in zip(*grid, strict=True)]
    return Scoreboard("Each score, with its interval below it" if interval else "Each score", grid, meanings(headings))


def scoring_overlays(items_by_model: Mapping[str, Sequence[ChartSpec]], colours: Mapping[str, int]) -> list[Lines]:
    """Return `overlays` of the curves from scoring. Of a chart with a curve for each fold, the first is taken."""
    single: dict[str, list[ChartSpec]] = defaultdict(list)
    for name, items in items_by_model.items():
        for chart in (item for item in items if isinstance(item, Lines)):
            if _FIRST_FOLD in chart.curves:
                first = {"": chart.curves[_FIRST_FOLD]}
                single[name].append(replace(chart, title=f"{chart.title}, {_FIRST_FOLD}", curves=first))
            elif list(chart.curves) == [""]:
                single[name].append(chart)
    return overlays(single, colours)


def overlays(
    items_by_model: Mapping[str, Sequence[ChartSpec]], colours: Mapping[str, int], min_models: int = 2
) -> list[Lines]:
    """Return one combined chart for each title under which enough models have curves, each in its model's colour."""
    by_title: dict[str, dict[str, Lines]] = defaultdict(dict)
    for name, items in items_by_model.items():
        for chart in items:
            if isinstance(chart, Lines):
                by_title[chart.title][name] = chart
    return [_overlay(charts, colours) for charts in by_title.values() if len(charts) >= min_models]


def _overlay(charts: dict[str, Lines], colours: Mapping[str, int]) -> Lines:
    curves = {
        f"{model}, {name}" if len(chart.curves) > 1 else model: (model, curve)
        for model, chart in charts.items()
        for name, curve in chart.curves.items()
    }
    return replace(
        next(iter(charts.values())),
        curves={label: curve for label, (_, curve) in curves.items()},
        colours={label: colours[model] for label, (model, _) in curves.items()},
        x_label=" or ".join(dict.fromkeys(chart.x_label for chart in charts.values())),
        y_label=" or ".join(dict.fromkeys(chart.y_label for chart in charts.values())),
    )


def data_section(facts: Mapping[str, Any], profile: pd.DataFrame | None, scored: Sequence[Scores]) -> Section:
    """Return the section about the data. `profile` is from `Table.describe`."""
    shown: list[ChartSpec] = [Facts("The table", {name: value for name, value in facts.items() if value is not None})]
    note = ""
    classified = [scores for scores in scored if scores.scorer.task.classes is not None]
    if classified:
        totals = classified[0].confusion_matrix.sum(axis=1)
        shares = totals / totals.sum()
        shown.append(Bars("Classes", "share of the scored rows", list(map(str, shares.index)), shares.to_numpy()))
        note = f"Always answering {shares.idxmax()}, the commonest class, gives an accuracy of {as_text(shares.max())}."
    if profile is not None:
        table = flattened(profile.dropna(axis="columns", how="all"))
        cells = [list(map(_profile_cell, row)) for row in table.itertuples(index=False)]
        shown.append(Listing("Columns", pd.DataFrame(cells, columns=table.columns, dtype=object)))
    return Section("The data", note, shown)


def _profile_cell(value: Any) -> Any:
    if pd.isna(value):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e12 else value


def reproduction(record: Mapping[str, Any]) -> Section:
    """Return the section on how to repeat the run, from the contents of ``run.json``, which hold no credentials."""
    note = (
        "The same rows, pipeline and versions give the same scores and models on any number of workers. Save the "
        "pipeline below as pipeline.yaml, in the folder from which this run was started, and run the command."
    )
    source = _spaced(record["input"])
    shown: list[Code | Facts] = [
        Code("Command", "dmlx run pipeline.yaml"),
        Code("Pipeline, with every default and override written out", as_yaml(record["pipeline"])),
        Facts("Input", source | {"read at (UTC)": record["started"].removesuffix("+00:00").replace("T", " ")}),
        *(Facts(f"Table {name}", _spaced(table)) for name, table in record.get("tables", {}).items()),
        Facts("Versions", record["versions"]),
    ]
    return Section("How to reproduce this", note, shown, is_folded=True)


def _spaced(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("_", " "): value for name, value in entries.items()}


class _QuotingRepresenter(SafeRepresenter):
    """Puts text that the page will escape in double quotes, where YAML reads an escape as the character itself."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        return super().represent_scalar(tag, value, style if printable(value) == value else '"', anchor)


def as_yaml(content: Any) -> str:
    """Return plain values as YAML, with the keys in their own order."""
    writer = YAML(typ="safe", pure=True)
    text = StringIO()
    writer.Representer = _QuotingRepresenter
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.ignore_aliases = lambda value: True
    writer.width = 110
    writer.dump(content, text)
    return text.getvalue()


# What the usual scores mean, for a reader who does not work with them.
_MEANINGS = {
    "accuracy": "the share of rows that get the right class",
    "balanced_accuracy": "the share of a class's rows that are found, averaged over the classes",
    "roc_auc": "the chance that a row of the class is scored above one that is not. Guessing gives 0.5",
    "average_precision": "precision, averaged over all thresholds. Guessing gives the class's share of the rows",
    "precision": "of the rows that are given the class, the share that have it",
    "recall": "of the rows that have the class, the share that are given it",
    "specificity": "of the rows that lack the class, the share that are not given it",
    "f1": "one figure that is high only if both precision and recall are",
    "log_loss": "a penalty for wrong probabilities, and most for confident mistakes",
    "brier_score": "the mean squared error of the probabilities",
    "rmse": "the typical error in the target's units, with large errors counting more",
    "mae": "the mean size of the error, in the target's units",
    "mape": "the mean size of the error as a share of the target, so 0.1 is 10 %. Targets near 0 make it huge",
    "mse": "the mean squared error",
    "mean_poisson_deviance": "the error of predicted counts, in which a miss counts less where more is expected",
    "mean_gamma_deviance": "the error of predicted amounts, relative to their size",
    **dict.fromkeys(["mean_tweedie_deviance", "mean_tweedie_deviance@"], "the error of amounts that are often 0"),
    **dict.fromkeys(["d2_tweedie_score", "d2_tweedie_score@"], "the share of the deviance that is explained"),
    "pinball_loss@": "the error of a predicted quantile, which is lowest if that share of targets lies below it",
    "coverage": "the share of targets inside their prediction intervals. It should be near their stated level",
    "interval_width": "the mean width of the prediction intervals, in the target's units",
    "coverage@": "the share of the items that are at the top of some user's list",
    "r2": "the share of the target's variance that is explained. Always predicting the mean gives 0",
    "ndcg": "how near the top of a list is to the best order, from 0 to 1",
    "ndcg@": "how near the top of a list is to the best order, from 0 to 1",
    "precision@": "the share of the top of a list that is relevant",
    "recall@": "the share of the relevant items that are at the top of a list",
    "map": "the precision at each relevant item of a list, averaged",
    "mrr": "one over the place of a list's first relevant item, averaged",
    "inertia": "the squared distances from the rows to their clusters' centres",
    "silhouette": "how much nearer a row is to its own cluster than to the next, from -1 to 1",
}


def meanings(metrics: Iterable[str]) -> dict[str, str]:
    """Return the meaning of each metric that has one. ``f1[a]`` and ``f1[b]`` share the entry ``f1``."""
    names = (metric.partition("[")[0] for metric in metrics)
    stems = {name: re.sub(r"(?<=@)[\d.]+$|_(macro|micro|weighted)$", "", name) for name in names}
    return {name: _MEANINGS[stem] for name, stem in stems.items() if stem in _MEANINGS}

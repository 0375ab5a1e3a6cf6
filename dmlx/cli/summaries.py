"""What ``describe``, ``init`` and ``check`` print for people."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dmlx.cli import terminal
from dmlx.cli.terminal import counted
from dmlx.models.table_steps import match_sentence
from dmlx.pipeline.advice.draft import Draft
from dmlx.pipeline.advice.survey import Concern, TableSurvey

if TYPE_CHECKING:
    from dmlx.pipeline.preparation import Run
from dmlx.report.text import as_text, joined

_MAX_NAMES_LISTED = 20


def print_survey(name: str, survey: TableSurvey) -> None:
    """Print what ``describe`` found. Times get a table of their own, since each is as wide as several numbers."""
    frame = survey.description.drop(columns="kind").reset_index()
    figures = ["mean", "std", "min", "max"]
    is_time = pd.Series([not isinstance(end, float) and not pd.isna(end) for end in frame["min"]], dtype=bool)
    frame[figures] = frame[figures].map(_figure)
    title = f"{name}: {counted(survey.n_rows, 'row')}, {counted(len(frame), 'column')}"
    shown = frame.assign(**{key: frame[key].mask(is_time, "") for key in figures})
    terminal.print_table(title, shown if frame["levels"].notna().any() else shown.drop(columns="levels"), figures)
    if is_time.any():
        terminal.print_table("Times", frame.loc[is_time, ["column", "min", "mean", "max"]], figures)
    _print_concerns("Worth a look before training", survey.concerns)


def _figure(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return as_text(int(value) if value.is_integer() and abs(value) < 1e12 else value)
    if isinstance(value, pd.Timedelta | np.timedelta64):
        span = pd.Timedelta(value)
        return str(span.round("s") if abs(span) > pd.Timedelta(minutes=1) else span).removeprefix("0 days ")
    return str(value).replace("T", " ").partition(".")[0].removesuffix(" 00:00:00")


def print_draft(draft: Draft) -> None:
    """Print what ``init`` chose, and why."""
    facts = _target_facts(draft) | {"features": _listed(draft.features), "models": ", ".join(draft.models)}
    terminal.print_facts("The pipeline", facts)
    _print_concerns("Left out", draft.dropped)
    _print_concerns("Converted", draft.derived)
    _print_concerns("Kept as they are, but worth a look", draft.tolerated)
    if offers := draft.offers.made:
        terminal.print_facts("Offered as comments in the file", {offer.key: offer.reason for offer in offers})


def print_auto_plan(draft: Draft, run: "Run") -> None:
    """Print what ``auto`` will predict from what, and the options that the table suggests."""
    data = run.file.spec.data
    terminal.print_facts("The task", _target_facts(draft) | {"features": _listed(run.features)})
    _print_concerns("Left out", [concern for concern in draft.dropped if concern.column in data.drop])
    _print_concerns("Converted", draft.derived)
    _print_concerns("Kept as they are, but worth a look", draft.tolerated)
    time, groups, _ = draft.offers
    hints = {}
    if time and not getattr(run.cv, "in_time", False):
        hints[f"--time {shlex.quote(time.value['column'])}"] = "If the model will predict later rows than these."
    if groups and data.groups is None:
        hints[f"--groups {shlex.quote(groups.value)}"] = "If the model will meet only new values of this id."
    if hints:
        terminal.print_facts("The scores may be too good without", hints)


def _target_facts(draft: Draft) -> dict[str, str]:
    classes = f"{draft.n_classes:,} classes" + (f", positive {draft.pos_label!r}" if draft.n_classes == 2 else "")
    unlabelled = f", and {draft.n_unlabelled:,} more that have no target" if draft.n_unlabelled else ""
    return {
        "target": f"{draft.target.name}: {classes if draft.n_classes else 'an amount'} ({draft.task})",
        "rows": f"{draft.survey.n_rows:,}{unlabelled}",
    }


def print_plan(plan: dict[str, Any]) -> None:
    """Print what ``check`` found: the data, the models and any doubtful features."""
    if leaks := [concern.column for concern in plan["concerns"] or () if concern.kind == "leak"]:
        terminal.print_line(f"Suspected leak: {joined(map(repr, leaks))}.")
    for name, table in plan["tables"].items():
        terminal.print_facts(f"Table {name}", _table_facts(table))
    facts = {
        **_table_facts(plan),
        "filter": plan["filter"] and plan["filter"] + (f" (keeps {plan['rows']:,})" if plan["rows"] else ""),
        **{key: None if plan[key] is None else str(plan[key]) for key in ("target", "pos_label", "weight", "groups")},
        "features": _listed(plan["features"]) if plan["models"] else None,
    }
    terminal.print_facts(plan["name"], {key: value for key, value in facts.items() if value is not None})
    for count in plan["joins"] or ():
        terminal.print_line(match_sentence(count))
    for name, model in plan["models"].items():
        terminal.print_facts(f"Model {name}", _steps(model))
    for name, entry in plan["bootstrap"].items():
        terminal.print_facts(f"Bootstrap {name}", entry)
    _print_concerns("Doubtful features", plan["concerns"] or [])
    if plan["concerns"] is None:
        terminal.print_line("The file is valid. No rows were read.")
    else:
        doubts = f", but has {counted(len(plan['concerns']), 'doubtful feature')}" if plan["concerns"] else ""
        terminal.print_line(f"The file is valid{doubts}.")


def _table_facts(table: dict[str, Any]) -> dict[str, str]:
    facts = {"data": f"{', '.join(table['paths'])} ({counted(table['stored_rows'], 'row')})"}
    return facts | {f"step {number}": step for number, step in enumerate(table["steps"], 1)}


def _steps(model: dict[str, Any]) -> dict[str, str]:
    steps = {"model": model["summary"]}
    if cv := model["cv"]:
        options = [f"{key}={cv[key]!r}" for key in ("n_splits", "n_repeats", "column") if cv.get(key) is not None]
        steps |= {"folds": f"{cv['type']}({', '.join(options)}), and a fit on all rows"}
    return steps | {key: ", ".join(model[key]) for key in ("metrics", "diagnostics") if model[key]}


def _print_concerns(title: str, concerns: Sequence[Concern]) -> None:
    if concerns:
        terminal.print_facts(title, {concern.column or "(no name)": concern.reason for concern in concerns})


def _listed(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _MAX_NAMES_LISTED else ""
    return f"{len(names):,}: {', '.join(names[:_MAX_NAMES_LISTED])}{more}"

"""The ``dmlx inspect`` command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import dmlx
from dmlx.cli import terminal
from dmlx.cli.options import plain_errors
from dmlx.cli.scripting import Json, Model
from dmlx.errors import DmlxError, without_credentials

if TYPE_CHECKING:
    import pandas as pd

    from dmlx.models.base import Estimator

_MAX_ROWS = 20


def inspect(
    model: Model,
    tree: Annotated[
        int | None, typer.Option(min=0, help="Print this tree of a forest or a boosted model, from 0.", metavar="N")
    ] = None,
    depth: Annotated[int, typer.Option(min=1, help="The levels of a tree to print.", metavar="N")] = 4,
    as_json: Json = False,
) -> None:
    """Show a saved model: its parameters, classes, columns and what it has learned."""
    with plain_errors(), terminal.speaking():
        from dmlx.models.pipeline import as_estimator
        from dmlx.pipeline.estimators import spec_of, summary_of

        fitted = as_estimator(loaded := dmlx.load(model))
        columns, details, rules = _columns(fitted), _details(fitted, model), _rules(loaded, tree, depth)
        classes = fitted.labels_.to_pylist() if hasattr(fitted, "labels_") and hasattr(fitted, "classes_") else None
        if as_json:
            tables = {"columns": columns.to_dict("records"), "details": {t: _plain(d) for t, d in details.items()}}
            terminal.print_json({"model": spec_of(loaded), "classes": classes, **tables, "tree": rules})
            return
        facts = {"model": summary_of(loaded)} | ({"classes": ", ".join(map(repr, classes))} if classes else {})
        terminal.print_facts(without_credentials(model), facts)
        for title, detail in ({"Columns that it needs": columns} | details).items():
            if isinstance(detail, dict):
                terminal.print_facts(title, detail)
            elif len(detail) > 2 * _MAX_ROWS:
                terminal.print_table(f"{title} ({_MAX_ROWS} of {len(detail):,}; --json has all)", detail[:_MAX_ROWS])
            else:
                terminal.print_table(title, detail)
        for line in rules.split("\n") if rules else ():
            terminal.say(line)


def _columns(model: "Estimator") -> "pd.DataFrame":
    import pandas as pd

    known = {
        column.name: (column.holds, column.kind, None if column.levels is None else len(column.levels))
        for column in getattr(model, "columns_", ())
    }
    rows = [(name, *known.get(name, (None, None, None))) for name in model.input_columns]
    frame = pd.DataFrame(rows, columns=["column", "holds", "kind", "levels"]).astype({"levels": "Int64"})
    return frame.dropna(axis="columns", how="all")


def _details(model: "Estimator", path: str) -> dict[str, Any]:
    """Loading vouches only for what prediction uses, so the figures that describe a model may still be damaged."""
    try:
        return _exhibited(model)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DmlxError(f"{path} is damaged: {error}") from error


def _exhibited(model: "Estimator") -> dict[str, Any]:
    """The model's exhibits that are figures or tables, by title. A curve is given by its last point."""
    import pandas as pd

    from dmlx.plots.specs import Bars, Facts, Lines, Listing

    details: dict[str, Any] = {}
    for exhibit in model.report_items():
        if isinstance(exhibit, Facts):
            details[exhibit.title] = dict(exhibit.values)
        elif isinstance(exhibit, Listing):
            details[exhibit.title] = exhibit.frame
        elif isinstance(exhibit, Bars):
            frame = pd.DataFrame({"name": exhibit.names, exhibit.value_label: exhibit.values})
            details[exhibit.title] = frame.sort_values(exhibit.value_label, ascending=False, kind="stable")
        elif isinstance(exhibit, Lines):
            curves = {name or exhibit.y_label: curve for name, curve in exhibit.curves.items() if len(curve[0])}
            ends = {f"{name} ({exhibit.x_label}: {x[-1]:g})": y[-1] for name, (x, y, *_) in curves.items()}
            details[exhibit.title] = ends
    return details


def _plain(detail: Any) -> Any:
    return detail if isinstance(detail, dict) else detail.to_dict("records")


def _rules(loaded: Any, tree: int | None, depth: int) -> str | None:
    """A decision tree is always printed, and one of many only if it is asked for."""
    from dmlx.models.trees.display import export_text

    last = loaded.steps[-1][1] if hasattr(loaded, "steps") else loaded
    if tree is None and not isinstance(last, dmlx.DecisionTreeClassifier | dmlx.DecisionTreeRegressor):
        return None
    return export_text(last, tree=tree or 0, max_depth=depth)

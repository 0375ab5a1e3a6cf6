"""The commands that use a saved model: ``inspect``, ``predict``, ``recommend`` and ``export``."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dmlx
from dmlx.cli import terminal
from dmlx.cli.options import (
    CsvOptions,
    Data,
    Format,
    Json,
    MemoryLimit,
    Model,
    Overwrite,
    Quiet,
    Scheduler,
    Tables,
    Threads,
    Verbose,
    Version,
    Workers,
    computing_for,
    named_paths,
    on_cluster,
    open_data,
    plain_errors,
)
from dmlx.errors import DmlxError, without_credentials
from dmlx.garbage import lasting_imports

if TYPE_CHECKING:
    import pandas as pd

    from dmlx.data.table import Table
    from dmlx.models.base import Estimator

_MAX_ROWS = 20


def inspect(
    model: Model,
    tree: Annotated[
        int | None,
        typer.Option(min=0, help="Print this tree of a forest or a boosted model. The first is 0.", metavar="N"),
    ] = None,
    depth: Annotated[int, typer.Option(min=1, help="How many levels of the tree to print.", metavar="N")] = 4,
    as_json: Json = False,
) -> None:
    """Show a saved model: its parameters, classes, columns and what it has learned."""
    with plain_errors(), terminal.verbosity():
        from dmlx.models.pipeline import as_estimator
        from dmlx.pipeline.estimators import spec_of, summary_of

        loaded = dmlx.load(model)
        fitted = as_estimator(loaded)
        columns = _columns(fitted)
        details = _details(fitted, model)
        rules = _rules(loaded, tree, depth)
        classes = fitted.labels_.to_pylist() if hasattr(fitted, "labels_") and hasattr(fitted, "classes_") else None
        if as_json:
            tables = {
                "columns": columns.to_dict("records"),
                "details": {title: _plain(detail) for title, detail in details.items()},
            }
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
            terminal.print_line(line)


def _columns(model: "Estimator") -> "pd.DataFrame":
    import pandas as pd

    columns = getattr(model, "columns_", ())
    generated = getattr(model, "generated_", None)
    kinds = generated.kinds if generated else [column.kind for column in columns]
    known = {
        column.name: (column.holds, kind, None if column.levels is None else len(column.levels))
        for column, kind in zip(columns, kinds, strict=True)
    }
    rows = [(name, *known.get(name, (None, None, None))) for name in model.input_columns]
    frame = pd.DataFrame(rows, columns=["column", "holds", "kind", "levels"]).astype({"levels": "Int64"})
    return frame.dropna(axis="columns", how="all")


def _details(model: "Estimator", path: str) -> dict[str, Any]:
    """Return what the model has learned. Loading checks only what prediction uses, so this may still be damaged."""
    try:
        return _report_details(model)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DmlxError(f"{path} is damaged: {error}") from error


def _report_details(model: "Estimator") -> dict[str, Any]:
    """Return the model's report items as numbers or tables, by title. A curve is given by its last point."""
    import pandas as pd

    from dmlx.plots.specs import Bars, Facts, Lines, Listing

    details: dict[str, Any] = {}
    for item in model.report_items():
        if isinstance(item, Facts):
            details[item.title] = dict(item.values)
        elif isinstance(item, Listing):
            details[item.title] = item.frame
        elif isinstance(item, Bars):
            frame = pd.DataFrame({"name": item.names, item.value_label: item.values})
            details[item.title] = frame.sort_values(item.value_label, ascending=False, kind="stable")
        elif isinstance(item, Lines):
            curves = {name or item.y_label: curve for name, curve in item.curves.items() if len(curve[0])}
            ends = {f"{name} ({item.x_label}: {x[-1]:g})": y[-1] for name, (x, y, *_) in curves.items()}
            details[item.title] = ends
    return details


def _plain(detail: Any) -> Any:
    return detail if isinstance(detail, dict) else detail.to_dict("records")


def _rules(loaded: Any, tree: int | None, depth: int) -> str | None:
    """Return a tree as text. That of a forest or a boosted model is returned only if `tree` asks for it."""
    from dmlx.models.trees.display import export_text

    last = loaded.steps[-1][1] if hasattr(loaded, "steps") else loaded
    if tree is None and not isinstance(last, dmlx.DecisionTreeClassifier | dmlx.DecisionTreeRegressor):
        return None
    return export_text(last, tree=tree or 0, max_depth=depth)


def predict(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(help="The folder for the predictions.", metavar="FOLDER")],
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy to the output. Repeatable.", metavar="COLUMN")
    ] = None,
    reasons: Annotated[
        int, typer.Option(min=0, help="Add this many columns that move each row's score the most.", metavar="N")
    ] = 0,
    tables: Tables = None,
    pipeline: Annotated[
        Path | None,
        typer.Option(
            help="Compute this pipeline file's derived columns, if the model does not do so itself.", metavar="FILE"
        ),
    ] = None,
    format: Format = None,
    csv_options: CsvOptions = None,
    version: Version = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Write a model's predictions as Parquet, in the order of the input's rows."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        with lasting_imports():
            from dmlx.engine import span
            from dmlx.models.pipeline import as_estimator
            from dmlx.models.replay import replay_of, replayed
            from dmlx.models.table_steps import match_sentence
            from dmlx.models.unknown_categories import unseen_sentences
            from dmlx.monitoring.api import change_sentences, check_inputs

        fitted = as_estimator(dmlx.load(model))
        replay = replay_of(fitted)
        stored = open_data(data, format, csv_options, version, replay and replay.data_.csv_options)
        file = None
        if pipeline is not None:
            from dmlx.pipeline.data_section import predict_with_file
            from dmlx.pipeline.file import read_pipeline

            file = read_pipeline(pipeline)
        derived = file.spec.data.derive if file else ()
        prepared = replayed(fitted, stored, named_paths(tables), keep or (), made_later=derived)
        fitted = prepared.model
        table = prepared.rows
        kept = list(prepared.kept.values())
        scorer = fitted
        if reasons:
            from dmlx.explanations.outputs import WithReasons

            scorer = WithReasons(fitted, reasons)
            terminal.show_note(f"A reason with a positive value raises {scorer.score_words}.")
        if file is None:
            predictions = dmlx.predict(scorer, table, keep=kept)
        else:
            predictions, table = predict_with_file(file, scorer, table, kept)
        predictions = prepared.with_kept_names(predictions)
        predictions.check_target(out, overwrite)
        options = (scheduler, workers, threads, memory_limit)
        inputs = [entry.stored for entry in prepared.tables] or [table]
        with computing_for(inputs, options, "predict", table, out), span("predict"):
            predictions.to_parquet(out, overwrite=overwrite)
            changes, unseen = check_inputs(fitted, table)
            joins = prepared.match_counts()
        for count in joins:
            terminal.show_note(match_sentence(count))
        for sentence in [*change_sentences(changes), *unseen_sentences(unseen)]:
            terminal.show_warning(sentence)
        details = {"drift": changes.to_dict("index")} | ({"joins": joins} if joins else {})
        _print_written(predictions, out, as_json, unseen_categories=unseen.to_dict("index"), **details)


def _print_written(table: "Table", out: str, as_json: bool, **details: Any) -> None:
    folder = without_credentials(out)
    if as_json:
        terminal.print_json({"folder": folder, "rows": len(table), "columns": table.columns} | details)
    else:
        terminal.print_line(f"Wrote {len(table):,} rows to {folder}: {', '.join(table.columns)}")


def recommend(
    model: Annotated[str, typer.Argument(help="A saved recommender.", metavar="MODEL")],
    user: Annotated[list[str] | None, typer.Option(help="A user's id. Repeat it for more.", metavar="ID")] = None,
    users: Annotated[str | None, typer.Option(help="Data whose user column lists the users.", metavar="DATA")] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="How many items to list for each user.", metavar="N")] = 10,
    items: Annotated[
        str | None, typer.Option(help="Data whose item column lists the only items to recommend.", metavar="DATA")
    ] = None,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Allow items that the user had in the training data.")
    ] = False,
    out: Annotated[
        str | None, typer.Option(help="The folder for the lists. Without it, they are printed.", metavar="FOLDER")
    ] = None,
    format: Format = None,
    csv_options: CsvOptions = None,
    version: Version = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """List a recommender's best items for some users or, by default, for all that it knows."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        from dmlx.data.writer import check_target
        from dmlx.models.recommend.estimator import Recommender

        if user and users:
            raise DmlxError("Give --user or --users, not both.")
        if not user and out is None:
            raise DmlxError("Give --out for the lists, or --user to print some.")
        loaded = dmlx.load(model)
        *transformers, fitted = [step for _, step in getattr(loaded, "steps", [("", loaded)])]
        if not isinstance(fitted, Recommender):
            raise DmlxError(f"{model} holds a {type(fitted).__name__}, which is no recommender. Use dmlx predict.")
        derives, sources = _derives_of(fitted.user, transformers)
        table = _derived(open_data(users, format, csv_options, version), derives, fitted.user) if users else None
        if user and derives:
            user_ids = _derived(_raw_ids(user, derives, sources), derives, fitted.user)
        else:
            user_ids = _typed(user, fitted.users_.values.type) if user else table
        item_derives, _ = _derives_of(fitted.item, transformers)
        allowed = _derived(open_data(items, format, csv_options, None), item_derives, fitted.item) if items else None
        make_lists = partial(fitted.recommend, user_ids, n, items=allowed, exclude_seen=not include_seen)
        if out is None:
            frame = _printable(make_lists().to_arrow())
            if as_json:
                terminal.print_json(frame.to_dict("records"))
            else:
                terminal.print_table("The best items", frame.astype(dict.fromkeys(frame.columns[:2], str)))
            return
        if table is None:
            check_target(out, overwrite)
        else:
            table.as_outputs_for(table).check_target(out, overwrite)
        with on_cluster(scheduler, workers, threads, memory_limit, name="recommend", reading=table, out=out):
            lists = make_lists()
            lists.to_parquet(out, overwrite=overwrite)
        _print_written(lists, out, as_json)


def _derives_of(column: str, transformers: list[Any]) -> tuple[list[Any], list[str]]:
    """Return the parts of the model's derives that a `column` of ids needs, and the raw columns that those read."""
    from dmlx.models.preprocessing.derive import Derive

    derives: list[Any] = []
    needed = [column]
    for step in reversed(transformers):
        derived = [name for name in needed if name in step.expressions] if isinstance(step, Derive) else []
        if derived:
            derives.insert(0, step.restricted_to(derived))
            others = [name for name in needed if name not in derived]
            needed = list(dict.fromkeys([*others, *derives[0].input_types_]))
    return derives, needed


def _derived(table: Any, derives: list[Any], column: str) -> Any:
    for step in derives:
        table = step.transform_table(table)
    return table.select(column)


def _raw_ids(ids: list[str], derives: list[Any], sources: list[str]) -> Any:
    """Return `ids` as a table of the one raw column that the users' ids are derived from."""
    if len(sources) == 1:
        kind = next(step.input_type(sources[0]) for step in derives if sources[0] in step.input_types_)
        if kind is not None:
            return dmlx.as_table({sources[0]: _typed(ids, kind)})
    raise DmlxError(
        f"The model derives its user ids from {', '.join(map(repr, sources))}, which --user cannot give. "
        "Give --users with the raw columns, and --out."
    )


def _printable(lists: Any) -> Any:
    """Return the lists as a DataFrame, with ids that JSON cannot spell written as text."""
    import pyarrow as pa

    from dmlx.data.identity import is_bytes, label_texts
    from dmlx.data.output import to_pandas

    for index, field in enumerate(lists.schema):
        if is_bytes(field.type) or pa.types.is_decimal(field.type):
            lists = lists.set_column(index, field.name, pa.array(label_texts(lists.column(index)), pa.string()))
    return to_pandas(lists)


def _typed(ids: list[str], kind: Any) -> Any:
    import pyarrow as pa

    from dmlx.data.identity import is_bytes

    if is_bytes(kind):
        return ids  # Text is the same id as its bytes.
    try:
        return pa.array(ids).cast(pa.int64() if pa.types.is_signed_integer(kind) else kind)
    except pa.ArrowException as error:
        raise DmlxError(f"The model's user ids are {kind}, which --user does not fit: {error}") from error


def export(
    model: Model,
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Write ONNX. This is the only format, but it must be named.")
    ] = False,
    out: Annotated[
        str | None, typer.Option(help="The file to write.", metavar="FILE", show_default="MODEL, ending in .onnx")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the --out file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Convert a tree, forest, boosted or linear model to ONNX, with its preprocessing."""
    with plain_errors():
        if not onnx:
            raise DmlxError(f"Name the format: dmlx export {model} --onnx")
        out = out or f"{model.removesuffix('.dmlx')}.onnx"
        graph = dmlx.to_onnx(dmlx.load(model), out, overwrite=overwrite).graph
        inputs, outputs = ({entry.name: entry.doc_string for entry in side} for side in (graph.input, graph.output))
        if as_json:
            terminal.print_json({"out": out, "inputs": inputs, "outputs": outputs})
            return
        terminal.print_line(f"Wrote {out}")
        for title, described in (("Inputs", inputs), ("Outputs", outputs)):
            terminal.print_line(f"{title}:")
            for name, words in described.items():
                terminal.print_line(f"  {name}: {words}")

"""The ``dmlx recommend`` command."""

from typing import Annotated, Any

import typer

import dmlx
from dmlx.cli import terminal
from dmlx.cli.options import MemoryLimit, Overwrite, Scheduler, Threads, Workers, cluster, plain_errors
from dmlx.cli.predict import print_written
from dmlx.cli.scripting import Json, Quiet
from dmlx.errors import DmlxError


def recommend(
    model: Annotated[str, typer.Argument(help="A saved recommender.", metavar="MODEL")],
    user: Annotated[list[str] | None, typer.Option(help="A user's id. Repeat it for more.", metavar="ID")] = None,
    users: Annotated[str | None, typer.Option(help="Parquet data with the user column.", metavar="DATA")] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="Items for each user.")] = 10,
    include_seen: Annotated[bool, typer.Option("--include-seen", help="Allow items seen in training.")] = False,
    out: Annotated[str | None, typer.Option(help="The folder for the lists. Without it they are printed.")] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """List the best items for some users or, by default, for all that the model knows."""
    with plain_errors(), terminal.speaking(quiet):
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
        table = _derived(dmlx.read_parquet(users), derives, fitted.user) if users else None
        if user and derives:
            asked = _derived(_raw_ids(user, derives, sources), derives, fitted.user)
        else:
            asked = _typed(user, fitted.users_.values.type) if user else table
        if out is None:
            found = _printable(fitted.recommend(asked, n, exclude_seen=not include_seen).to_arrow())
            if as_json:
                terminal.print_json(found.to_dict("records"))
            else:
                terminal.print_table("The best items", found.astype(dict.fromkeys(found.columns[:2], str)))
            return
        if table is None:
            check_target(out, overwrite)
        else:
            table.as_outputs_for(table).check_target(out, overwrite)
        with cluster(scheduler, workers, threads, memory_limit, name="recommend", reading=table, out=out):
            lists = fitted.recommend(asked, n, exclude_seen=not include_seen)
            lists.to_parquet(out, overwrite=overwrite)
        print_written(lists, out, as_json)


def _derives_of(user: str, transformers: list[Any]) -> tuple[list[Any], list[str]]:
    """Return the parts of the model's derives that the users' ids need, and the raw columns that those read."""
    from dmlx.models.preprocessing.derive import Derive

    derives: list[Any] = []
    needed = [user]
    for step in reversed(transformers):
        if isinstance(step, Derive) and (made := [name for name in needed if name in step.expressions]):
            derives.insert(0, step.restricted_to(made))
            needed = list(dict.fromkeys([*(name for name in needed if name not in made), *derives[0].input_types_]))
    return derives, needed


def _derived(table: Any, derives: list[Any], user: str) -> Any:
    for step in derives:
        table = step.transform_table(table)
    return table.select(user)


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

    for at, field in enumerate(lists.schema):
        if is_bytes(field.type) or pa.types.is_decimal(field.type):
            lists = lists.set_column(at, field.name, pa.array(label_texts(lists.column(at)), pa.string()))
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

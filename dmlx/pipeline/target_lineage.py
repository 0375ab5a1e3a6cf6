"""Finding the features that a pipeline's steps compute from the target, such as its mean by customer.

Such a feature holds its own row's target, which no choice of folds can keep out, and its values seldom show it. So it
is found from the steps alone. A history of the target is fair, since it has only earlier rows.
"""

from collections.abc import Collection, Iterator

from dmlx.models.preprocessing.derive import needed_expressions
from dmlx.models.replay import Replay, TableRecipe
from dmlx.models.table_steps import AggregateStep, JoinStep
from dmlx.pipeline.preparation import Run
from dmlx.pipeline.sources import source_paths
from dmlx.pipeline.tables import DATA

_StoredColumn = tuple[frozenset[str], str]  # a table's paths, and a column's name


def features_from_target(run: Run, target_names: Collection[str]) -> list[str]:
    """Return the features that read the stored column of the target, which may have any of `target_names`."""
    steps = [applied.step for applied in run.tables.data.steps]
    # Aggregated rows have a target of their own, even if it is named after a stored column.
    if not steps or any(isinstance(step, AggregateStep) for step in steps):
        return []
    targets = {(paths, name) for paths, name in _stored_columns(run, target_names) if name in target_names}

    def reads_target(features: Collection[str]) -> bool:
        return not targets.isdisjoint(_stored_columns(run, features))

    return [feature for feature in run.features if reads_target([feature])] if reads_target(run.features) else []


def _stored_columns(run: Run, columns: Collection[str]) -> set[_StoredColumn]:
    """Return the stored columns that `columns` are computed from, other than through a history."""
    spec = run.file.spec
    data = run.tables.data
    _, sources = needed_expressions(spec.data.derive, data.result.columns, columns)
    replay = Replay.needed_for(sources, data, run.tables.further)
    recipes = {recipe.name: recipe for recipe in replay.tables_}

    def read_by(recipe: TableRecipe) -> Iterator[_StoredColumn]:
        section, place = (spec.tables[recipe.name], ("tables", recipe.name)) if recipe.name else (spec.data, DATA)
        paths = frozenset(source_paths(run.file, section, place))
        yield from ((paths, column.name) for column in recipe.columns)
        for step in recipe.steps:
            if isinstance(step, JoinStep):
                yield from read_by(recipes[step.table])

    return set(read_by(replay.data_)) if sources else set()

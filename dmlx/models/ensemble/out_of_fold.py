"""Out-of-fold predictions: each row's outputs from a model that was fitted without it.

`FoldedInputs` cuts a table into one set of folds, fits models on them, and gives their out-of-fold scores as a lazy
table. A fold is a filter and each fold's fits are one job, so nothing of a row's size reaches the driver::

    rows = FoldedInputs.of(inputs, cv=5, seed=0, by_class=True)
    by_fold = rows.fit([model])  # {fold: [fitted model]}
    scores = rows.scores(by_fold, ["p_no", "p_yes"], class_scores, classes)  # Inputs, with the roles' columns

Cross-validation shares the functions that give a fold's two sides and that apply each fold's model to its rows.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from dmlx import engine
from dmlx.data.dataset import Inputs, Length
from dmlx.data.memo import Memo
from dmlx.data.profile import profile
from dmlx.data.table import Table
from dmlx.errors import DmlxError, ParameterError, RunError
from dmlx.models.base import Estimator
from dmlx.models.jobs import held_if_small, run_jobs
from dmlx.models.nesting import holds_out_rows
from dmlx.models.validation_rows import splitter_within
from dmlx.sampling.folds import Fold, Folds, Splitter

CONCURRENT_MODELS = 3  # on one fold


class _Time(NamedTuple):
    """What folds in time go by: a column, or else the order of the rows."""

    column: str | None
    is_feature: bool
    gap: Length


def _time_of(cv: Any) -> _Time | None:
    is_in_time = isinstance(cv, Splitter) and cv.in_time
    return _Time(getattr(cv, "column", None), not cv.hidden, cv.gap) if is_in_time else None


def inputs_for_fit(inputs: Inputs, cv: Any, model: Estimator | None = None) -> Inputs:
    """Return what `model` is fitted on beside the folds of `cv`, a number or a splitter.

    A time column that `cv` hides is no feature. If the model holds out rows itself, or is None, it is told the time.
    """
    return _with_time(inputs, _time_of(cv), model is None or holds_out_rows(model))


def _with_time(inputs: Inputs, time: _Time | None, is_needed: bool) -> Inputs:
    if time is not None and (is_needed or not time.is_feature):
        inputs = inputs.ordered_in_time(time.column, is_feature=time.is_feature, gap=time.gap)
    return inputs if is_needed else inputs.without_time()


class FoldSides(NamedTuple):
    """How to take one fold's training and test rows from the table of all folds. It holds no rows itself."""

    number: int
    split: Fold
    roles: Callable[[Table], Inputs]
    time: _Time | None

    @classmethod
    def of_each(cls, inputs: Inputs, folds: Folds, splitter: Splitter) -> list["FoldSides"]:
        """Return an entry for each of the `folds` that `splitter` made of `inputs`."""
        names = ("target", "weight", "groups", "has_names", "in_time", "time", "gap")
        roles = partial(Inputs, **{name: getattr(inputs, name) for name in names})
        return [cls(number, split, roles, _time_of(splitter)) for number, split in enumerate(folds.splits)]

    def train_and_test(self, table: Table, needs_time: bool) -> tuple[Inputs, Inputs]:
        """Return the training and the test rows. A hidden time column stays, as the time of the training rows."""
        time_column = self.time.column if self.time else None
        split = self.split._replace(hidden=tuple(name for name in self.split.hidden if name != time_column))
        train = _with_time(self.roles(held_if_small(split.train(table), table)), self.time, needs_time)
        return train, _with_time(self.roles(held_if_small(split.test(table), table)), self.time, is_needed=False)


@contextmanager
def naming_rows(rows: str) -> Iterator[None]:
    """Make an error say which `rows` it is about, since it may not be true of the whole table."""
    try:
        yield
    except (CancelledError, RunError):
        raise
    except DmlxError as error:
        error.args = (f"In {rows}: {error}",)
        raise
    except Exception as error:
        error.add_note(f"This happened in {rows}.")
        raise


def fit_copy(model: Estimator, train: Inputs, test: Inputs | None = None) -> Any:
    """Return a copy of `model` that is fitted on `train`, without its results for each row. A search gives its best."""
    return clone(model).fit_inputs(train).delegate().frozen_copy()


class FoldedInputs(NamedTuple):
    """A table that is cut into folds, which hold out each row at most once."""

    inputs: Inputs
    folds: Folds
    splitter: Splitter

    @classmethod
    def of(cls, inputs: Inputs, cv: Any, seed: int | None, *, by_class: bool) -> "FoldedInputs":
        """Cut `inputs` into the folds that `cv` stands for, which respect their groups and their time.

        With `by_class`, a number of folds is stratified unless some class has fewer rows than that.
        """
        if by_class and isinstance(cv, Integral):
            levels = profile(inputs.table, {str(inputs.target): "classes"}).columns[0].levels
            by_class = levels is not None and levels.weight.min() >= cv
        splitter = splitter_within(inputs, cv, seed, by_class=by_class)
        folds = splitter.folds(inputs.table, inputs.target, inputs.groups)
        if folds.n_repeats > 1:
            raise ParameterError("cv holds out some rows more than once, so they have no one prediction.", "cv")
        return cls(inputs, folds._replace(table=folds.table.cached(only_if_small=True)), splitter)

    def fit(
        self,
        models: Sequence[Any],
        folds: Iterable[int] | None = None,
        fit_model: Callable[[Any, Inputs, Inputs], Any] = fit_copy,
    ) -> dict[int, list[Any]]:
        """Return, for the number of each of `folds` or of all, ``fit_model(model, train, test)`` for each model.

        A fold's models get the same training table, so they share its profile and its bins.
        """
        sides = FoldSides.of_each(self.inputs, self.folds, self.splitter)
        numbers = list(range(len(sides)) if folds is None else folds)
        jobs = [(sides[number], tuple(models), fit_model) for number in numbers]
        results = run_jobs("fold-fit", self.folds.table, _fit_fold, jobs, checkpoint=True)
        return dict(zip(numbers, results, strict=True))

    def scores(
        self,
        by_fold: Mapping[int, Sequence[Estimator]],
        names: Sequence[str],
        function: Callable[..., np.ndarray],
        *args: Any,
        keeps_features: bool = False,
    ) -> Inputs:
        """Return the rows that the folds of `by_fold` hold out, lazily, with their models' scores as the features.

        ``function(a fold's models, Arrow rows, *args)`` gives float64 (rows, names), and may read the target. The
        columns that have a role are kept. A name that the table has already gets a leading underscore.
        """
        inputs = inputs_for_fit(replace(self.inputs, table=self.folds.table), self.splitter)
        fields = [(inputs.table.unused_name(name), pa.float64()) for name in names]
        table = with_out_of_fold(
            inputs.table, self.folds.splits, by_fold, fields, _as_columns, function, args, reads=[str(inputs.target)]
        )
        features = [name for name in inputs.feature_names if name not in self.folds.splits[0].hidden]
        table = table.select([*dict(fields), *(features if keeps_features else ()), *inputs.role_columns])
        return replace(inputs, table=table, has_names=True, shared_features=None)


def class_scores(models: Sequence[Any], rows: pa.Table, classes: pa.Array) -> np.ndarray:
    """Return the classifiers' scores side by side, with a column for each model and each of `classes`."""
    return np.hstack([model._for_classes(model._class_scores(rows), classes) for model in models])


def predictions(models: Sequence[Any], rows: pa.Table) -> np.ndarray:
    """Return the regressors' predictions, as (rows, models)."""
    return np.column_stack([model._predict(rows) for model in models])


def with_out_of_fold(
    table: Table,
    splits: Sequence[Fold],
    by_fold: Mapping[int, Sequence[Estimator]],
    fields: Sequence[tuple[str, pa.DataType]],
    function: Callable[..., Sequence[Any]],
    *args: Any,
    reads: Sequence[str] = (),
) -> Table:
    """Return the rows of `table` that the folds of `by_fold` hold out, with new columns from those folds' models.

    ``function(a fold's models, its Arrow rows, *args)`` gives an array for each field. The rows have the fold's number
    first, the columns in `reads`, and the models' features.
    """
    column = splits[0].column
    numbers = sorted(by_fold)
    if splits[0].leaves_rows_untested or len(numbers) < len(splits):
        table = table.keep_rows(_is_in_folds, [column], numbers)
    features = (name for models in by_fold.values() for model in models for name in model.input_columns)
    shared_models = [engine.broadcast("model", [model.frozen_copy() for model in by_fold[fold]]) for fold in numbers]
    needs = list(dict.fromkeys([column, *reads, *features]))
    return table.derive(fields, _by_own_fold, needs, numbers, shared_models, function, args)


def _fit_fold(table: Table, job: tuple[FoldSides, tuple[Any, ...], Callable[..., Any]]) -> list[Any]:
    """Fit a fold's models. This runs on the driver or, for a small table, inside one task."""
    sides, models, fit_model = job
    with engine.span(f"fold {sides.number + 1}"), naming_rows(f"the training rows of fold {sides.number + 1}"):
        train, test = sides.train_and_test(table, needs_time=True)
        train.table.memo = Memo(keeps_last_shared=True)
        return engine.run_concurrently([partial(fit_model, model, train, test) for model in models], CONCURRENT_MODELS)


def _is_in_folds(rows: pa.Table, numbers: list[int]) -> np.ndarray:
    return np.isin(rows.column(0).to_numpy(), numbers)


def _as_columns(models: list[Any], rows: pa.Table, function: Callable[..., np.ndarray], args: tuple) -> list[Any]:
    return list(function(models, rows, *args).T)


def _by_own_fold(
    rows: pa.Table, numbers: list[int], by_fold: list[Any], function: Callable[..., Sequence[Any]], args: tuple
) -> list[pa.ChunkedArray]:
    folds = rows.column(0).to_numpy()
    outputs = [
        function(models, rows.filter(folds == fold), *args) for fold, models in zip(numbers, by_fold, strict=True)
    ]
    places = np.argsort(np.argsort(folds, kind="stable"))
    return [pa.chunked_array(map(pa.array, parts)).take(places) for parts in zip(*outputs, strict=True)]

"""`TargetEncoder`, which replaces each category by its smoothed mean of the target.

A fit takes one pass for the vocabularies and one for the sums. Cross-fitting takes one more, for the sums by fold.
"""

from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine, rules
from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Dataset, Inputs, Roles, load_roles
from dmlx.data.identity import label_texts
from dmlx.data.inputs import as_table
from dmlx.data.profile import ColumnProfile, Use
from dmlx.data.records import has_form
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError
from dmlx.models.features.fold_sums import MAX_KEPT_LEVELS, Outputs, codes_of, radix_of, sum_by_fold
from dmlx.models.features.inner_folds import InnerFolds, with_inner_folds
from dmlx.models.inference import copy_columns
from dmlx.models.preprocessing.base import Transformer, fill_transformer_docstring
from dmlx.models.validation_rows import CV, splitter_within
from dmlx.sampling.given_folds import GivenFolds

_MAX_NUMBERED_CLASSES = 20
_MAX_ENCODINGS = 2**26  # levels times outputs times folds

_fill_docstring = fill_docstring(
    target="""
        y : str or array-like
            The target. If it is a column of `X`, that column passes through, and `transform` does not need it.
        """
)


@fill_transformer_docstring
class TargetEncoder(Transformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Replace each categorical column by the mean of the target in each level, shrunk towards the overall mean.

    `fit_transform`, and so a Pipeline's fit, encodes each row from the other folds. `transform` uses all the training
    rows, and is for new rows only. Missing is a level, and an unseen level gets the overall mean. dmlx's trees need no
    such step, since they make target statistics by themselves.

    Parameters
    ----------
    target_type : {"auto", "continuous", "binary", "multiclass"}, default "auto"
        With "auto", text, booleans and up to 20 different whole numbers are classes. Two classes give the share of the
        second. More give a column for each class, named like ``city_high``.
    smooth : "auto" or float, default "auto"
        The weight of the overall mean, in rows. With "auto" it is the level's variance over that of all the rows.
    cv : int or splitter, default 5
        The folds of `fit_transform`. A number keeps groups whole and, inside folds in time, uses only earlier rows.
        A splitter must test each row once, and train on all the others.
    $random_state
    $categorical_features
    $passthrough

    Attributes
    ----------
    categories_ : list of ndarray
        The sorted levels of each encoded column, and last None if some were missing.
    encodings_ : list of ndarray
        What those levels become. With more than two classes, each column has an array for each class.
    target_mean_ : float or ndarray of shape (n_classes,)
        What an unseen level becomes.
    target_type_ : str
        The kind of the target.
    classes_ : ndarray or None
        The class labels.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> sales = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome", "Rome"], "price": [1.5, 2.5, 4.5, 5.5]})
    >>> dmlx.TargetEncoder(smooth=1).fit(sales, "price").transform(pd.DataFrame({"city": ["Oslo", "Lima"]}))
       city
    0   2.5
    1   3.5
    """

    _rules: ClassVar[dict[str, rules.Rule]] = Transformer._rules | {
        "target_type": rules.one_of("auto", "continuous", "binary", "multiclass"),
        "smooth": rules.one_of("auto") | rules.number(0),
        "cv": CV,
        "random_state": rules.SEED,
    }
    _max_levels = MAX_KEPT_LEVELS
    target_type: str
    smooth: Any
    cv: Any
    random_state: int | None

    target_type_: Literal["continuous", "binary", "multiclass"]
    target_labels_: pa.Array | None
    # For each encoded column, float64 (levels + 2, outputs): a row for missing, one for each level, and one for unseen.
    tables_: list[np.ndarray]
    has_missing_: list[bool]
    means_: np.ndarray  # float64 (outputs,)

    def __init__(
        self,
        *,
        target_type: str = "auto",
        smooth: float | str = "auto",
        cv: Any = 5,
        random_state: int | None = 0,
        categorical_features: Any = None,
        passthrough: Any = None,
    ) -> None:
        self._set_arguments(locals())

    @_fill_docstring
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the encodings from all the rows. To encode these same rows, use `fit_transform`.

        Parameters
        ----------
        $X
        $target
        $sample_weight

        Returns
        -------
        self
        """
        return self.fit_inputs(Inputs.of(X, y, sample_weight))

    @_fill_docstring
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Any:
        """Fit, and return `X` with each row encoded from the folds that it is not in.

        Parameters
        ----------
        $X
        $target
        $sample_weight
        groups : str or array-like, optional
            Says which rows belong together. No row is then encoded from its own group.

        Returns
        -------
        Table, DataFrame, Arrow table or ndarray
            As from `transform`.
        """
        inputs = Inputs.of(X, y, sample_weight, groups)
        table = self.fit_transform_inputs(inputs)
        return self._in_kind_of(X, table.select(self.transform_table(as_table(X), inputs.has_names).columns))

    def fit_transform_inputs(self, inputs: Inputs) -> Table:
        """Fit on `inputs`, and return their table with each row encoded from the other folds."""
        table = super().fit_transform_inputs(inputs)
        if not len(self.changed_):
            return table
        folded, folds = self._folds(inputs)
        names = [folded.unused_name(f"encoded {name}") for name in self.made_columns]
        by_fold = engine.broadcast("transformer", (self._changed, self._tables(inputs, folded, folds)[0]))
        needs = [*self.encoded_columns, folds.column]
        folded = folded.derive([(name, pa.float64()) for name in names], _out_of_fold, needs, by_fold, folds)
        transformed = self.transform_table(folded, ignore=inputs.role_columns)
        return copy_columns(transformed, names, self.made_columns).select(table.columns)

    def _folds(self, inputs: Inputs) -> tuple[Table, InnerFolds]:
        if isinstance(self.cv, Integral):
            return with_inner_folds(inputs, int(self.cv), self.random_state)
        splitter = splitter_within(inputs, self.cv, self.random_state, by_class=self.target_labels_ is not None)
        table, splits, n_repeats = splitter.folds(inputs.table, inputs.target, inputs.groups)
        is_partition = splitter.is_partition if isinstance(splitter, GivenFolds) else not splits[0].leaves_rows_untested
        if n_repeats > 1 or not is_partition:
            raise ParameterError("cv must test each row once and train on all the others, or be a number.", "cv")
        return table, InnerFolds(splits[0].column, len(splits), is_forward=False)

    def _seconds_to_fit(self, n_rows: int, n_columns: int) -> float:
        return 2e-7 * n_rows * n_columns  # a column may have a level for each row

    def _transforms_use(self, use: Use) -> bool:
        return use == "categorical"

    def _load(self, inputs: Inputs) -> Dataset:
        if inputs.target is None:
            raise DmlxError("TargetEncoder requires y to be passed, but the target y is None.")
        data = super()._load(inputs)
        levels = self._target_profile(inputs).levels
        self.target_labels_ = None if levels is None else levels.values
        self.target_type_ = "continuous" if levels is None else "binary" if len(levels.values) <= 2 else "multiclass"
        if self.target_type == "binary" and self.target_type_ != "binary":
            raise ParameterError(f"target_type is 'binary', but {inputs.target!r} has more classes.", "target_type")
        if self.target_type == "multiclass":
            self.target_type_ = "multiclass"
        return replace(data, roles=data.roles._replace(target=inputs.target))

    def _target_profile(self, inputs: Inputs) -> ColumnProfile:
        is_number = holds(inputs.table.schema.field(inputs.target).type) == "numbers"
        if self.target_type == "auto" and is_number:
            with suppress(DmlxError):  # fractions, or too many values for classes
                target = load_roles(inputs, "classes").columns[0]
                if len(target.column.levels or ()) <= _MAX_NUMBERED_CLASSES:
                    return target
        is_continuous = self.target_type == "continuous" or (self.target_type == "auto" and is_number)
        return load_roles(inputs, "response" if is_continuous else "classes").columns[0]

    def _fit(self, data: Dataset) -> None:
        inputs = Inputs(data.table, data.roles.target, data.roles.weight)
        self.means_ = self._outputs_and_means(inputs)[1]
        tables, self.has_missing_ = self._tables(inputs, *with_inner_folds(inputs, 1, None))
        self.tables_ = [table[:, 0] for table in tables]

    def _outputs_and_means(self, inputs: Inputs) -> tuple[Outputs, np.ndarray]:
        roles = Roles(inputs.target, self.target_labels_, inputs.weight, inputs.weight, None)
        target = load_roles(inputs, "response" if self.target_labels_ is None else "classes").columns[0]
        if target.levels is None:
            mean = target.moments.mean
            return Outputs(roles, None, mean, target.moments.variance**0.5 or 1.0, n_powers=2), np.array([mean])
        by_class = np.eye(len(target.levels.values))[:, -1 if self.target_type_ == "binary" else 0 :]
        return Outputs(roles, by_class), target.levels.weight @ by_class / target.levels.weight.sum()

    def _tables(self, inputs: Inputs, table: Table, folds: InnerFolds) -> tuple[list[np.ndarray], list[bool]]:
        """Return each column's encodings as (levels + 2, folds, outputs), and whether it has missing values.

        A single fold learns from itself.
        """
        columns = self._changed
        if not columns:
            return [], []
        outputs, means = self._outputs_and_means(inputs)
        if sum(map(radix_of, columns)) * len(means) * folds.n_folds > _MAX_ENCODINGS:
            raise DmlxError(
                f"TargetEncoder holds at most {_MAX_ENCODINGS:,} encodings, one for each level, class and fold. "
                f"Put {max(columns, key=radix_of).name!r} in passthrough: dmlx's models take categories as they are."
            )
        summed = sum_by_fold(table, folds, outputs, [[column] for column in columns], list(map(radix_of, columns)))
        tables = []
        for column, (keys, sums) in zip(columns, summed, strict=True):
            dense = np.zeros((len(sums), radix_of(column) + 1, folds.n_folds))
            dense[:, keys] = sums if folds.n_folds == 1 else folds.seen_by_fold(sums)
            encodings = outputs.centre + outputs.scale * self._shrunk_means(dense)
            encodings = np.where(np.isnan(encodings), means[:, None, None], encodings)  # a fold that may see no row
            tables.append(np.ascontiguousarray(encodings.transpose(1, 2, 0)))
        return tables, [bool((keys == 0).any()) for keys, _ in summed]

    def _shrunk_means(self, sums: np.ndarray) -> np.ndarray:
        """Return the encodings as (outputs, levels, folds), from sums in the form of `FoldSums.sums`."""
        weights = sums[0]
        firsts, seconds = (sums[1:2], sums[2:]) if self.target_labels_ is None else (sums[1:], sums[1:])
        with np.errstate(invalid="ignore", divide="ignore"):
            overall = firsts.sum(axis=1, keepdims=True) / weights.sum(axis=0)
            smoothing = self.smooth
            if smoothing == "auto":
                variance = seconds.sum(axis=1, keepdims=True) / weights.sum(axis=0) - overall**2
                smoothing = np.maximum(seconds / weights - (firsts / weights) ** 2, 0) / variance
            shrunk = (firsts + smoothing * overall) / (weights + smoothing)
        return np.where(np.isfinite(shrunk), shrunk, overall)

    def _check_state(self) -> None:
        super()._check_state()
        n_outputs = len(self.target_labels_ or ()) if self.target_type_ == "multiclass" else 1
        if not (
            len(self.tables_) == len(self.has_missing_) == len(self.changed_)
            and has_form(self.means_, np.float64, n_outputs)
            and all(
                column.levels is not None and has_form(table, np.float64, radix_of(column) + 1, n_outputs)
                for column, table in zip(self._changed, self.tables_, strict=True)
            )
        ):
            raise ValueError("its encodings do not match its columns")

    @property
    def encoded_columns(self) -> list[str]:
        """The categorical columns that become numbers."""
        return [column.name for column in self._changed]

    @property
    def categories_(self) -> list[np.ndarray]:
        """The sorted levels of each encoded column, and last None if some were missing."""
        check_is_fitted(self)
        pairs = zip(self._changed, self.has_missing_, strict=True)
        return [np.array(column.level_values() + [None] * has_missing, object) for column, has_missing in pairs]

    @property
    def encodings_(self) -> list[np.ndarray]:
        """What each of `categories_` becomes, for each column and, with more than two classes, for each class."""
        check_is_fitted(self)
        pairs = zip(self.tables_, self.has_missing_, strict=True)
        return [np.append(line[1:-1], line[: int(has_missing)]) for table, has_missing in pairs for line in table.T]

    @property
    def target_mean_(self) -> Any:
        """What an unseen level becomes."""
        return self.means_ if self.target_type_ == "multiclass" else float(self.means_[0])

    @property
    def classes_(self) -> np.ndarray | None:
        """The class labels, or None for a continuous target."""
        return None if self.target_labels_ is None else self.target_labels_.to_numpy(zero_copy_only=False)

    def _suffixes(self, column: Column) -> list[str]:
        return [f"_{text}" for text in label_texts(self.target_labels_)] if self.target_type_ == "multiclass" else [""]

    def _fields_of(self, column: Column, stored: pa.Field) -> list[pa.Field]:
        return [pa.field(column.name + suffix, pa.float64()) for suffix in self._suffixes(column)]

    def _transform_column(self, position: int, rows: pa.Table) -> list[Any]:
        table = self.tables_[np.searchsorted(self.changed_, position)]
        return list(table.T.take(_table_rows(self.columns_[position], rows), axis=1))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _table_rows(column: Column, rows: pa.Table) -> np.ndarray:
    """Return each value's row in a table of encodings. That of an unseen one is -1, and so the last."""
    return codes_of(column, rows) + 1


def _out_of_fold(rows: pa.Table, fitted: tuple[list[Column], list[np.ndarray]], folds: InnerFolds) -> list[np.ndarray]:
    encoded = (table[_table_rows(column, rows), folds.of(rows)] for column, table in zip(*fitted, strict=True))
    return [line for values in encoded for line in np.ascontiguousarray(values.T)]

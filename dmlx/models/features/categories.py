"""The step that decides what becomes of each categorical column, and fits its target statistics.

One pass samples the rows. If the sample shows only columns of few levels and no useful combination, that is all.
Otherwise one pass finds the vocabularies, and one sums the target by level and inner fold. A column of many levels then
gets statistics, beside it or in its place, or is left out if it says nothing of the target.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs, load_roles
from dmlx.data.identity import label_texts
from dmlx.data.profile import MAX_LEVELS, MAX_VOCABULARY_BYTES, ColumnProfile, Use, Weights, profile
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.models.features.category_sample import CategorySample, Combination, SampledCategory, sample_rows
from dmlx.models.features.evidence import ROWS_PER_FREE_LEVEL, out_of_fold_p_value, significance_for
from dmlx.models.features.fold_sums import MAX_KEPT_LEVELS, FoldSums, Outputs, outputs_for, sum_by_fold
from dmlx.models.features.generated import Kind
from dmlx.models.features.hidden_effects import ResidualSample, by_rows
from dmlx.models.features.inner_folds import InnerFolds, with_inner_folds
from dmlx.models.features.request import Addition, FeatureRequest
from dmlx.models.features.target_statistics import CategoryStatistics, smoothing_of, statistics_of

_FEW_LEVELS = 32  # A column of no more is always read as it is.
_MANY_LEVELS = 256  # A tree's column of more gets statistics on any number of rows.
_N_FOLDS = 5
_N_FOLDS_IN_TIME = 8
_MAX_TREE_LEVELS = 65_535
_MAX_CELLS = 2**23  # levels times features, which the single columns share. The combinations share half as many.
_MIN_KEPT_LEVELS = 2**16
_ROWS_PER_SORTED_LEVEL = 50
_ROWS_PER_RAW_LEVEL = 4  # With fewer rows, or with more levels than the next limit, statistics replace a column.
_MAX_RAW_LEVELS = 2**13


class _CategoryChoices(NamedTuple):
    """What the sample suggests."""

    large: list[str]  # the columns that may need statistics
    doubted: list[str]  # those that show no effect on the target
    combinations: list[Combination]

    @property
    def singles(self) -> list[str]:
        return list(dict.fromkeys([*self.large, *self.doubted]))


def add_category_statistics(inputs: Inputs, fields: list[pa.Field], request: FeatureRequest) -> Addition:
    """Add the useful statistics of the categorical columns among `fields`, and leave out the useless ids."""
    names = [field.name for field in fields if request.is_category(field)]
    unchanged = Addition([], inputs.table, {})
    if not names or len(inputs.table) <= _FEW_LEVELS:
        return unchanged
    weights = load_roles(inputs, request.target_use).weights
    outputs = outputs_for(inputs, request)
    table, folds = with_inner_folds(inputs, _N_FOLDS_IN_TIME if inputs.in_time else _N_FOLDS, request.seed)
    rows = sample_rows(table, [*names, *inputs.role_columns, folds.column], inputs.weight, request.seed)
    if len(rows) <= _FEW_LEVELS:
        return unchanged
    sample = CategorySample(rows, names, folds, outputs)
    suggested = _suggest(sample, rows, weights, request)
    if not any(suggested):
        return unchanged

    columns, summed = _sums_of(suggested, inputs, table, folds, outputs, request)
    significance = significance_for(weights)
    doubted = [name for name in suggested.doubted if _p_value(summed[name,], folds, weights) > significance]
    useless = _without_hidden_effect(doubted, inputs, request, significance)
    too_large = [name for name in columns if _is_beyond_limits(columns[name], request)]
    with_statistics = [name for name in too_large if name not in useless]
    if request.family != "linear":
        # A forest is more accurate without statistics if it can sort the levels by one output itself.
        can_sort = request.family == "trees" and outputs.n_outputs == 1
        max_sorted = min(_MAX_RAW_LEVELS, weights.n_positive / _ROWS_PER_SORTED_LEVEL) if can_sort else 0
        unsorted = [name for name in suggested.large if len(columns[name].levels or ()) > max_sorted]
        with_statistics += [name for name in unsorted if name not in doubted]
    sums = {members: summed[members] for members in summed if len(members) > 1 or members[0] in with_statistics}
    replaced = too_large + [name for name in with_statistics if _has_rare_levels(columns[name], weights)]
    useless = [name for name in useless if name not in too_large]
    if sums or len({*replaced, *useless}) < len(inputs.feature_names):
        replaced += useless
    elif not useless:  # A model needs some feature.
        sums = summed

    kinds: dict[str, Kind] = dict.fromkeys(replaced, "categorical")
    left_out = [_without_levels(columns[name]) for name in kinds]
    if not sums:
        return Addition([], inputs.table, kinds, left_out)
    generator, table = _with_statistics(table, folds, outputs, columns, sums, weights)
    return Addition([generator], table.drop(folds.column), kinds, left_out)


def _suggest(sample: CategorySample, rows: pa.Table, weights: Weights, request: FeatureRequest) -> _CategoryChoices:
    n_levels = {name: category.most_levels_in(weights.n_positive) for name, category in sample.categories.items()}
    many = [name for name in n_levels if n_levels[name] > _FEW_LEVELS]
    max_free = min(_MANY_LEVELS, weights.n_positive / ROWS_PER_FREE_LEVEL)
    can_test = sample.can_test and not request.is_aggregated
    if request.family == "linear":  # The estimates are rough, so half of a limit is enough to look closer.
        shares = {
            name: n_levels[name] * max(1 / MAX_LEVELS, rows[name].nbytes / len(rows) / MAX_VOCABULARY_BYTES)
            for name in many
        }
        large = [name for name in many if shares[name] > 0.5]
    else:
        large = [name for name in many if n_levels[name] > (max_free if can_test else _MAX_TREE_LEVELS / 2)]
    if not can_test:
        return _CategoryChoices(large, [], [])
    combinations = [] if request.family == "linear" else sample.useful_combinations()
    combined = {name for members in combinations for name in members}
    # A forest tries few features in a node, so a useless one costs it accuracy on any number of rows.
    min_tested = 0 if request.family == "trees" else max_free
    tested = [name for name in many if name not in combined and n_levels[name] > min_tested]
    doubted = [name for name in tested if sample.p_value(name) > significance_for(weights)]
    return _CategoryChoices(large, doubted, combinations)


def _sums_of(
    suggested: _CategoryChoices,
    inputs: Inputs,
    table: Table,
    folds: InnerFolds,
    outputs: Outputs,
    request: FeatureRequest,
) -> tuple[dict[str, Column], dict[Combination, FoldSums]]:
    """Return the suggested columns with their vocabularies, and their sums over all the rows."""
    wanted: list[Combination] = [(name,) for name in suggested.singles]
    width = 1 + outputs.n_outputs
    limits = [_max_levels(_MAX_CELLS, width * len(wanted))] * len(wanted)
    limits += [_max_levels(_MAX_CELLS // 2, width * len(suggested.combinations))] * len(suggested.combinations)
    wanted += suggested.combinations
    uses: dict[str, Use] = {name: "categorical" for members in wanted for name in members}
    max_levels = MAX_LEVELS if request.family == "linear" else max(limits)
    vocabularies = profile(inputs.table, uses, inputs.weight, max_levels=max_levels).columns
    columns = {entry.column.name: _repeated_if_unique(entry, inputs) for entry in vocabularies}
    sums = sum_by_fold(table, folds, outputs, [[columns[name] for name in members] for members in wanted], limits)
    return columns, dict(zip(wanted, sums, strict=True))


def _max_levels(n_cells: int, n_features: int) -> int:
    return min(MAX_KEPT_LEVELS, max(_MIN_KEPT_LEVELS, n_cells // max(1, n_features)))


def _repeated_if_unique(entry: ColumnProfile, inputs: Inputs) -> Column:
    """Return the column. If hardly any of its values comes twice, only those that do are worth looking up."""
    assert entry.levels
    is_repeated = entry.levels.weight > 1
    if inputs.weight is not None or len(is_repeated) < _MIN_KEPT_LEVELS or is_repeated.mean() > 0.01:
        return entry.column
    return replace(entry.column, levels=entry.levels.values.filter(is_repeated), partial=True)


def _without_levels(column: Column) -> Column:
    assert column.levels is not None
    return replace(column, levels=column.levels.take(np.empty(0, int)), partial=True)


def _p_value(level_sums: FoldSums, folds: InnerFolds, weights: Weights) -> float:
    return out_of_fold_p_value(level_sums.sums, folds, weights.total, weights.squares)


def _is_beyond_limits(column: Column, request: FeatureRequest) -> bool:
    return column.partial or (request.family != "linear" and len(column.levels or ()) > _MAX_TREE_LEVELS)


def _has_rare_levels(column: Column, weights: Weights) -> bool:
    return len(column.levels or ()) > min(_MAX_RAW_LEVELS, weights.n_positive / _ROWS_PER_RAW_LEVEL)


def _without_hidden_effect(names: list[str], inputs: Inputs, request: FeatureRequest, significance: float) -> list[str]:
    """Return those of `names` that fail the last test too.

    A linear model keeps a column that matters only within groups or periods, since its other coefficients depend on it.
    """
    inputs = by_rows(inputs) if request.family == "linear" else inputs
    if not names or (sample := ResidualSample.draw(inputs, request, names)) is None:
        return []
    return [name for name in names if sample.hidden_p_value(SampledCategory.of(sample.rows[name])) > significance]


def _with_statistics(
    table: Table,
    folds: InnerFolds,
    outputs: Outputs,
    columns: dict[str, Column],
    sums: dict[Combination, FoldSums],
    weights: Weights,
) -> tuple[CategoryStatistics, Table]:
    """Return the generator, and the training table with its out-of-fold features."""
    mean_weight = weights.total / weights.n_positive
    whole = []
    by_fold = []
    for level_sums in sums.values():
        counted = level_sums.sums / mean_weight
        smoothing = smoothing_of(counted, folds)
        whole.append(statistics_of(counted.sum(axis=2), smoothing))
        by_fold.append(statistics_of(folds.seen_by_fold(counted), smoothing))
    sources = [name for name in columns if any(name in members for members in sums)]
    generator = CategoryStatistics(
        [columns[name] for name in sources],
        _feature_names(table, list(sums), outputs),
        [[sources.index(name) for name in members] for members in sums],
        offsets_of([len(level_sums.keys) for level_sums in sums.values()]),
        np.concatenate([level_sums.keys for level_sums in sums.values()]),
        np.concatenate(whole),
    )
    return generator, generator.add_out_of_fold(table, folds, np.concatenate(by_fold))


def _feature_names(table: Table, combinations: list[Combination], outputs: Outputs) -> list[str]:
    classes = outputs.roles.classes
    if outputs.n_outputs == 1:
        kinds = ["target"]
    elif len(classes or ()) == outputs.n_outputs:
        kinds = [f"target {label}" for label in label_texts(classes)]
    else:
        kinds = [f"target code {number}" for number in range(outputs.n_outputs)]
    taken = set(table.columns)
    names = []
    for name in (f"{' × '.join(members)} ({kind})" for members in combinations for kind in ("count", *kinds)):
        while name in taken:
            name = f"_{name}"
        taken.add(name)
        names.append(name)
    return names

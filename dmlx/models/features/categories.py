"""The step that decides what becomes of each categorical column, and fits its target statistics.

One pass samples the rows. If the sample shows only columns of few levels and no useful combination, that is all.
Otherwise one pass finds the vocabularies, and one sums the target by level and inner fold. A column of many levels then
gets statistics, beside it or in its place, or is left out if it says nothing of the target.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column, holds
from dmlx.data.dataset import Inputs, load_roles
from dmlx.data.identity import label_texts
from dmlx.data.profile import MAX_LEVELS, ColumnProfile, Use, Weights, default_use, profile
from dmlx.data.sources import offsets_of
from dmlx.data.table import Table
from dmlx.models.features.category_sample import CategorySample, Combination, sample_rows
from dmlx.models.features.evidence import ROWS_PER_FREE_LEVEL, out_of_fold_p_value
from dmlx.models.features.fold_sums import MAX_KEPT_LEVELS, FoldSums, Outputs, sum_by_fold
from dmlx.models.features.inner_folds import InnerFolds, with_inner_folds
from dmlx.models.features.request import Addition, FeatureRequest
from dmlx.models.features.target_statistics import CategoryStatistics, smoothing_of, statistics_of
from dmlx.sampling.streams import stream_key, uniforms

FEW_LEVELS = 32  # A column of no more is always read as it is.

_N_FOLDS = 5
_N_FOLDS_IN_TIME = 8
_MAX_OUTPUTS = 10
_MAX_TREE_LEVELS = 65_535
_SIGNIFICANCE = 0.002
_MAX_CONDITIONS = 32  # ordered columns that a conditional test takes into account
_MAX_CELLS = 2**23  # levels times features, which the single columns share. The combinations share half as many.
_MIN_KEPT_LEVELS = 2**16
_MANY_LEVELS = 256
_ROWS_PER_RAW_LEVEL = 4
_MAX_RAW_LEVELS = 2**13


def add_category_statistics(inputs: Inputs, fields: list[pa.Field], request: FeatureRequest) -> Addition:
    """Add the useful statistics of the categorical columns among `fields`, and leave out the useless ids."""
    usable = [field for field in fields if holds(field.type)]
    names = [field.name for field in usable if field.name in request.categorical or default_use(field) != "ordered"]
    unchanged = Addition([], inputs.table, {})
    if not names or len(inputs.table) <= FEW_LEVELS:
        return unchanged
    weights = load_roles(inputs, request.target_use).weights
    outputs = _outputs(inputs, request)
    table, folds = with_inner_folds(inputs, _N_FOLDS_IN_TIME if inputs.in_time else _N_FOLDS, request.seed)
    rows = sample_rows(table, [*names, *inputs.role_columns, folds.column], len(names), inputs.weight, request.seed)
    if len(rows) <= FEW_LEVELS:
        return unchanged
    sample = CategorySample(rows, names, folds, outputs)

    is_linear = request.family == "linear"
    combinations = [] if is_linear else sample.useful_combinations()
    combined = {name for members in combinations for name in members}
    n_levels = {name: sample.categories[name].most_levels_in(weights.n_positive) for name in names}
    many = [name for name in names if n_levels[name] > FEW_LEVELS]
    # A forest tries few features in a node, so a useless one costs it accuracy on any number of rows.
    max_free = 0 if request.family == "trees" else weights.n_positive / ROWS_PER_FREE_LEVEL
    is_large = {name: _may_need_statistics(n_levels[name], rows[name], weights, request) for name in many}
    doubted = [name for name in many if (n_levels[name] > max_free or is_large[name]) and name not in combined]
    doubted = [name for name in doubted if sample.p_value(name) > _SIGNIFICANCE]
    singles = [name for name in many if name in doubted or is_large[name]]
    if not singles and not combinations:
        return unchanged

    width = 1 + outputs.count
    limits = [_max_levels(_MAX_CELLS, width * len(singles))] * len(singles)
    limits += [_max_levels(_MAX_CELLS // 2, width * len(combinations))] * len(combinations)
    uses: dict[str, Use] = {name: "categorical" for name in names if name in singles or name in combined}
    vocabularies = profile(inputs.table, uses, inputs.weight, max_levels=MAX_LEVELS if is_linear else max(limits))
    columns = {entry.column.name: _repeated_if_unique(entry, inputs) for entry in vocabularies.columns}
    wanted = [*((name,) for name in singles), *combinations]
    summed = sum_by_fold(table, folds, outputs, [[columns[name] for name in members] for members in wanted], limits)
    sums = dict(zip(wanted, summed, strict=True))

    doubted = [name for name in doubted if _p_value(sums[name,], folds, weights) > _SIGNIFICANCE]
    must_go = [name for name in columns if _is_beyond_limits(columns[name], request)]
    tested = [name for name in doubted if name not in must_go]
    if tested:
        ordered = [name for name in inputs.feature_names if name not in names]
        ordered = [name for name in ordered if holds(table.schema.field(name).type) not in ("text", None)]
        numbers = _sampled_numbers(table, ordered[:_MAX_CONDITIONS], len(names), inputs.weight, request.seed)
        p_values = sample.conditional_p_values(tested, numbers)
        must_go += [name for name, p_value in zip(tested, p_values, strict=True) if p_value > _SIGNIFICANCE]
    for name in singles:
        if name in doubted or (is_linear and name not in must_go):
            del sums[name,]
        elif not is_linear and _has_rare_levels(columns[name], weights):
            must_go.append(name)
    if not sums and set(must_go) == set(inputs.feature_names):  # a model needs some feature
        must_go = [name for name in must_go if name not in tested]
        sums = {} if tested else {wanted[0]: summed[0]}

    replaced = {name: "categorical" for name in names if name in must_go}
    left_out = [_without_levels(columns[name]) for name in replaced]
    if not sums:
        return Addition([], inputs.table, replaced, left_out)
    generator, table = _with_statistics(table, folds, outputs, columns, sums, weights)
    return Addition([generator], table.drop(folds.column), replaced, left_out)


def _outputs(inputs: Inputs, request: FeatureRequest) -> Outputs:
    """Return outputs of mean 0 and variance 1. Many classes each get some random numbers, which bounds the cost."""
    roles = request.roles(inputs)
    target = load_roles(inputs, request.target_use).columns[0]
    if target.levels is None:
        deviation = target.moments.variance**0.5
        return Outputs(roles, None, target.moments.mean, deviation if deviation > 0 else np.inf)
    shares = target.levels.weight / target.levels.weight.sum()
    if len(shares) > _MAX_OUTPUTS:
        by_class = uniforms(stream_key(request.seed, "class codes"), 0, len(shares) * _MAX_OUTPUTS)
        by_class = by_class.reshape(-1, _MAX_OUTPUTS)
    else:
        by_class = np.eye(len(shares))[:, int(len(shares) == 2) :]
    centred = by_class - shares @ by_class
    return Outputs(roles, centred / np.maximum(np.sqrt(shares @ centred**2), 1e-12))


def _may_need_statistics(n_levels: float, sampled: pa.ChunkedArray, weights: Weights, request: FeatureRequest) -> bool:
    if request.family != "linear":
        return n_levels > min(_MANY_LEVELS, weights.n_positive / ROWS_PER_FREE_LEVEL)
    return n_levels > MAX_LEVELS / 2 or n_levels * sampled.nbytes / len(sampled) > 2**25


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


def _sampled_numbers(
    table: Table, names: list[str], n_categories: int, weight: str | None, seed: int
) -> list[np.ndarray]:
    if not names:
        return []
    rows = sample_rows(table, names if weight is None else [*names, weight], n_categories, weight, seed)
    return [Column.of(rows.schema.field(name)).numbers(rows).astype(np.float64) for name in names]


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
    if outputs.count == 1:
        kinds = ["target"]
    elif len(classes or ()) == outputs.count:
        kinds = [f"target {label}" for label in label_texts(classes)]
    else:
        kinds = [f"target code {number}" for number in range(outputs.count)]
    taken = set(table.columns)
    names = []
    for name in (f"{' × '.join(members)} ({kind})" for members in combinations for kind in ("count", *kinds)):
        while name in taken:
            name = f"_{name}"
        taken.add(name)
        names.append(name)
    return names

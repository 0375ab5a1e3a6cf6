"""The parameters `monotonic_cst` and `interaction_cst`, from the user's columns to the features that trees split on.

A feature is in an interaction group if all the columns that it is made from are. A node may split on a feature only if
some group holds that feature and all those on the path from the root. `monotonic` enforces the directions.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dmlx import rules
from dmlx.data.columns import Column
from dmlx.data.dataset import named_features
from dmlx.errors import ParameterError
from dmlx.jit import read_only
from dmlx.models.features.generated import GeneratedFeatures

_MAX_MEMBERSHIPS = 2**26  # features times groups
_WORD_BITS = 64


def _are_directions(value: Any) -> bool:
    if isinstance(value, dict):
        return rules.COLUMNS.accepts(list(value)) and _are_directions(list(value.values()))
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and all(rules.number(-1, 1).accepts(entry) and entry in (-1, 0, 1) for entry in value)


def _are_groups(value: Any) -> bool:
    kinds = list | tuple | set | np.ndarray
    return isinstance(value, list | tuple) and all(
        isinstance(group, kinds) and rules.COLUMNS.accepts(list(group)) for group in value
    )


_DIRECTIONS = rules.Rule(
    "1, 0 or -1 for each column, as a list or as a mapping from column names",
    _are_directions,
    ({"type": "object"}, {"type": "array"}),
)
_GROUPS = rules.Rule("a list of lists of column names or positions", _are_groups, ({"type": "array"},))
CONSTRAINT_RULES = {
    "monotonic_cst": _DIRECTIONS | rules.NONE,
    "interaction_cst": rules.one_of("pairwise", "no_interactions") | _GROUPS | rules.NONE,
}


class Constraints(NamedTuple):
    """The constraints by feature. Each array is empty if there is none of its kind."""

    directions: (
        np.ndarray
    )  # int8 (features,): 1 if the score must not fall as the feature rises, and −1 for the reverse
    groups: np.ndarray  # int64 (features, words): a bit for each interaction group that the feature is in


NO_CONSTRAINTS = read_only(Constraints(np.empty(0, np.int8), np.empty((0, 0), np.int64)))


def monotonic_columns(monotonic_cst: Any, names: list[str]) -> dict[str, int]:
    """Return the direction of each constrained column among `names`."""
    if monotonic_cst is None:
        return {}
    if isinstance(monotonic_cst, dict):
        pairs = zip(named_features(list(monotonic_cst), names, "monotonic_cst"), monotonic_cst.values(), strict=True)
    elif len(monotonic_cst) == len(names):
        pairs = zip(names, monotonic_cst, strict=True)
    else:
        message = f"monotonic_cst has {len(monotonic_cst)} entries for {len(names)} columns. Give it by column name."
        raise ParameterError(message, "monotonic_cst")
    return {name: int(direction) for name, direction in pairs if direction}


def constraints_for(
    monotonic_cst: Any, interaction_cst: Any, columns: list[Column], generated: GeneratedFeatures | None
) -> Constraints:
    """Return the constraints on the features of a model that has the user's `columns`."""
    if monotonic_cst is None and interaction_cst is None:
        return NO_CONSTRAINTS
    generated = generated or GeneratedFeatures([], columns, [column.kind for column in columns])
    names = [column.name for column in columns]
    constraints = NO_CONSTRAINTS
    if by_name := monotonic_columns(monotonic_cst, names):
        for name, kind in zip(names, generated.kinds, strict=True):
            if name in by_name and kind != "ordered":
                use = "the offset" if kind == "offset" else f"{kind}, so its values have no order"
                raise ParameterError(f"monotonic_cst cannot constrain {name!r}, which is {use}.", "monotonic_cst")
        directions = [by_name.get(feature.name, 0) for feature in generated.features]
        constraints = constraints._replace(directions=np.array(directions, np.int8))
    if interaction_cst is not None:
        groups = _column_groups(interaction_cst, names, len(generated.features))
        constraints = constraints._replace(groups=_memberships(groups, columns, generated))
    return read_only(constraints)


def _column_groups(interaction_cst: Any, names: list[str], n_features: int) -> Sequence[Sequence[int]]:
    """Return each group's positions in `names`. As in scikit-learn, the columns of no group form one more."""
    size = min(len(names), 2 if interaction_cst == "pairwise" else 1)
    is_named = isinstance(interaction_cst, str)
    n_groups = len(names) ** size // size if is_named else len(interaction_cst)
    if n_groups * n_features > _MAX_MEMBERSHIPS:
        message = f"interaction_cst makes about {n_groups:,} groups, which is too many for {n_features:,} features."
        raise ParameterError(message, "interaction_cst")
    if is_named:
        return list(combinations(range(len(names)), size))
    position_of = {name: position for position, name in enumerate(names)}
    named = (named_features(list(group), names, "interaction_cst") for group in interaction_cst)
    groups = [sorted({position_of[name] for name in group}) for group in named]
    return [*groups, sorted(set(range(len(names))).difference(*groups))]


def _memberships(groups: Sequence[Sequence[int]], columns: list[Column], generated: GeneratedFeatures) -> np.ndarray:
    features, origins, _ = generated.origins(columns)
    n_bits = -(-len(groups) // _WORD_BITS) * _WORD_BITS
    members = np.array([(column, number) for number, group in enumerate(groups) for column in group]).T
    by_column = sparse.csr_array((np.ones(members.shape[1], np.int8), tuple(members)), (len(columns), n_bits))
    made_from = sparse.csr_array(
        (np.ones(len(features), np.int8), (features, origins)), (features[-1] + 1, len(columns))
    )
    is_member = (made_from @ by_column).toarray() == np.bincount(features)[:, None]
    return np.packbits(is_member, axis=1).view(np.int64)

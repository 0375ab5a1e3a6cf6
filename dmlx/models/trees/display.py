"""A fitted tree as text and as a picture, in the table's own names and values rather than in bins."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import rules
from dmlx.data.columns import Column
from dmlx.errors import DmlxError
from dmlx.models.trees.estimator import BinnedModel, TreeClassifier, TreeModel
from dmlx.models.trees.layout import MISSING_BIN
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, MISSING_RIGHT, SET_HEADER, Tree, fields_of
from dmlx.plots.specs import DiagramBranch, TreeDiagram
from dmlx.text import printable

DRAWN_DEPTH = 3
DRAWN_LEVELS = 6
_LIMIT = rules.whole(1) | rules.NONE
_MAX_LEAVES_DRAWN = 256
_MAX_SHARES = 3


def export_text(model: Any, *, tree: int = 0, max_depth: int | None = 10, max_levels: int | None = 10) -> str:
    """Return a tree's rules as text, in the table's own names and values.

    Parameters
    ----------
    model : estimator
        A fitted decision tree, forest or boosted model.
    tree : int, default 0
        Which of the model's trees to show.
    max_depth : int or None, default 10
        Deeper branches are summarised by their number of leaves. None shows all.
    max_levels : int or None, default 10
        The most categories that a condition lists. None lists all.

    Returns
    -------
    str
        One line for each branch.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> model = dmlx.DecisionTreeRegressor().fit(pd.DataFrame({"age": [20.0, 30.0, 50.0]}), [1, 1, 5])
    >>> print(dmlx.export_text(model))
    ├─ age ≤ 40 or missing → 1
    └─ age > 40 → 5
    """
    lines: list[str] = []
    is_second: list[bool] = []  # for each branch on the way to this one
    for depth, condition, outcome in branches_of(model, tree, max_depth, max_levels):
        if not depth:
            return str(outcome)
        is_second[depth - 1 :] = [len(is_second) >= depth]
        stem = "".join("   " if second else "│  " for second in is_second[:-1]) + ("└─" if is_second[-1] else "├─")
        lines.append(f"{stem} {condition}" if outcome is None else f"{stem} {condition} → {outcome}")
    return "\n".join(lines)


def plot_tree(
    model: Any, *, tree: int = 0, max_depth: int | None = DRAWN_DEPTH, max_levels: int | None = DRAWN_LEVELS
) -> Any:
    """Draw a tree's rules, with the root on the left.

    Parameters
    ----------
    model : estimator
        A fitted decision tree, forest or boosted model.
    tree : int, default 0
        Which of the model's trees to show.
    max_depth : int or None, default 3
        Deeper branches are summarised by their number of leaves. None shows all, up to 256 leaves.
    max_levels : int or None, default 6
        The most categories that a condition lists. None lists all.

    Returns
    -------
    matplotlib.figure.Figure
        The picture.

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> model = dmlx.DecisionTreeRegressor().fit(pd.DataFrame({"age": [20.0, 30.0, 50.0]}), [1, 1, 5])
    >>> dmlx.plot_tree(model).savefig("tree.png")
    """
    from dmlx.plots.drawing import draw

    branches = branches_of(model, tree, max_depth, max_levels)
    n_leaves = sum(branch.outcome is not None for branch in branches)
    if n_leaves > _MAX_LEAVES_DRAWN:
        raise DmlxError(f"A picture holds {_MAX_LEAVES_DRAWN} leaves, and this has {n_leaves:,}. Lower max_depth.")
    return draw(TreeDiagram("", branches))


def branches_of(model: Any, number: int, max_depth: int | None, max_levels: int | None) -> list[DiagramBranch]:
    """Return the branches of the model's tree `number`, in preorder."""
    model = model.delegate() if hasattr(model, "delegate") else model
    if not isinstance(model, BinnedModel):
        raise DmlxError(
            f"A {type(model).__name__} has no trees of its own to show. Pass a decision tree, a forest or a boosted "
            "model: for example, one of an ensemble's estimators_, or a pipeline's last step."
        )
    check_is_fitted(model)
    rules.whole(0, len(model.trees_) - 1).check("tree", number)
    _LIMIT.check("max_depth", max_depth)
    _LIMIT.check("max_levels", max_levels)
    return list(_TreeReader(model, model.trees_[number], max_levels).branches(max_depth))


class _Visit(NamedTuple):
    nodes: range  # of the subtree, which preorder keeps together
    depth: int
    condition: str
    reaching: dict[int, np.ndarray]  # for each feature that was tested above, a mask of the bins that get this far


class _TreeReader(NamedTuple):
    model: Any
    tree: Tree
    max_levels: int | None

    def branches(self, max_depth: int | None) -> Iterator[DiagramBranch]:
        """Yield the branches. This keeps a stack of its own, since a tree can be deeper than Python's."""
        pending = [_Visit(range(len(self.tree.nodes)), 0, "", {})]
        while pending:
            nodes, depth, condition, _ = visit = pending.pop()
            if self._node(nodes.start)[0] == LEAF:
                yield DiagramBranch(depth, condition, self._leaf(nodes.start))
            elif depth == max_depth:
                yield DiagramBranch(depth, condition, self._subtree(nodes))
            else:
                yield from [DiagramBranch(depth, condition, None)] if depth else []
                pending += reversed(self._children(visit))

    def _node(self, number: int) -> list[int]:
        return list(map(int, fields_of(self.tree.nodes[number])))

    def _children(self, visit: _Visit) -> list[_Visit]:
        kind, feature, cut, link = self._node(visit.nodes.start)
        if (used := vars(self.model).get("tree_features_")) is not None:
            feature = used[feature]
        column = self.model._feature_columns[feature]
        edges = self.model.edges_[feature]
        bins = np.arange(len(edges) + 2 if column.levels is None else len(column.levels) + 1)
        if kind == CATEGORY_SET:
            right = int(self.tree.sets[link])
            goes_right = _members(self.tree.sets, link, bins)
        else:
            right = link
            goes_right = np.where(bins == MISSING_BIN, kind == MISSING_RIGHT, bins > cut)
        if right not in visit.nodes:
            raise DmlxError("The tree is damaged: its nodes are not in preorder.")
        sides = [visit.reaching.get(feature, True) & side for side in (~goes_right, goes_right)]
        if column.levels is None:
            conditions = _thresholds(column, edges, cut, sides)
        else:
            conditions = _categories(column, sides, int(goes_right[MISSING_BIN]), self.max_levels)
        spans = range(visit.nodes.start + 1, right), range(right, visit.nodes.stop)
        return [
            _Visit(nodes, visit.depth + 1, printable(f"{column.name} {condition}"), visit.reaching | {feature: side})
            for nodes, condition, side in zip(spans, conditions, sides, strict=True)
        ]

    def _subtree(self, nodes: range) -> str:
        """Describe a subtree by how many leaves it has, and what they predict."""
        kinds, _, _, links = fields_of(self.tree.nodes[nodes.start : nodes.stop])
        entries = links[kinds == LEAF]
        if isinstance(self.model, TreeClassifier):
            labels = self.model.labels_.take(np.unique(self.tree.outputs[entries])).to_pylist()
            predicted = " or ".join(map(str, labels)) if len(labels) <= _MAX_SHARES else f"{len(labels):,} classes"
        else:
            values = self.tree.values[entries]
            predicted = f"{_number(values.min())} to {_number(values.max())}"
        return printable(f"… {len(entries):,} leaves: {predicted}")

    def _leaf(self, number: int) -> str:
        _, _, n_entries, first = self._node(number)
        outputs = self.tree.outputs[first : first + n_entries]
        values = self.tree.values[first : first + n_entries]
        if isinstance(self.model, TreeClassifier):
            largest = np.argsort(-values, kind="stable")[:_MAX_SHARES]
            shares = [f"{self.model.labels_[outputs[entry]].as_py()} {100 * values[entry]:.3g} %" for entry in largest]
            return printable(", ".join(shares + ["…"] * (n_entries > _MAX_SHARES)))
        if isinstance(self.model, TreeModel):
            return _number(values[0])
        labels = getattr(self.model, "labels_", None)  # of two classes, the one score is the second's
        if labels is not None and n_entries > 1:
            largest = np.argsort(-values, kind="stable")[:_MAX_SHARES]
            steps = [f"{values[entry]:+.4g} for {labels[outputs[entry]].as_py()}" for entry in largest]
            return printable(", ".join(steps + ["…"] * (n_entries > _MAX_SHARES)))
        about = "" if labels is None else f" for {labels[1 if len(labels) == 2 else outputs[0]].as_py()}"
        return printable(f"{values[0]:+.4g}{about}")


def _members(sets: np.ndarray, link: int, bins: np.ndarray) -> np.ndarray:
    n_listed = sets[link + 1]
    members = sets[link + SET_HEADER :]
    return np.isin(bins, members[:n_listed]) if n_listed else (members[bins >> 5] >> (bins & 31)) & 1 == 1


def _thresholds(column: Column, edges: np.ndarray, cut: int, sides: list[np.ndarray]) -> list[str]:
    if not 1 <= cut <= len(edges):
        return ["is not missing" if side[MISSING_BIN + 1 :].any() else "is missing" for side in sides]
    if column.holds != "numbers":
        edge = str(replace(column, levels=pa.array(edges[cut - 1 : cut])).level_values()[0])
    elif column.is_integer:
        edge = str(column.ordered_value(edges[cut - 1]))
    else:
        edge = repr(float(edges[cut - 1])).removesuffix(".0")  # the fewest digits that give the very same number
    return [f"{sign} {edge}{' or missing' * bool(side[MISSING_BIN])}" for sign, side in zip("≤>", sides, strict=True)]


def _number(value: float) -> str:
    """Return a leaf's value with six digits, or as many as it takes to show its whole part."""
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e17 else f"{value:.6g}"


def _categories(column: Column, sides: list[np.ndarray], with_missing: int, max_levels: int | None) -> list[str]:
    """Describe both sides. Unseen levels go the way of missing ones, so that side is named by what it is not."""
    codes = np.flatnonzero(sides[1 - with_missing]) - 1
    assert column.levels is not None
    shown = replace(column, levels=column.levels.take(codes[:max_levels])).level_values()
    names = [repr(level) if isinstance(level, str) else str(level) for level in shown]
    listed = ", ".join(names + [f"… {len(codes) - len(names):,} more"] * (len(codes) > len(names)))
    others = f"not in {{{listed}}}{' or missing' * bool(sides[with_missing][MISSING_BIN])}"
    return [f"in {{{listed}}}", others] if with_missing else [others, f"in {{{listed}}}"]

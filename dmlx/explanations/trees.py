"""The exact SHAP values of a tree, a forest or a boosted model. `tree_shap` has the method."""

import numpy as np
import pyarrow as pa

from dmlx.errors import DmlxError
from dmlx.explanations.attribution import Attribution, quadrature
from dmlx.explanations.origins import Origins, Players
from dmlx.explanations.tree_shap import (
    MAX_POINTS,
    TILE_ROWS,
    FeatureMap,
    NodeValues,
    TreePath,
    add_tree_shap,
    fill_node_values,
)
from dmlx.models.trees.boosting.model import BoostedModel
from dmlx.models.trees.estimator import BinnedModel
from dmlx.models.trees.tree import LEAF, depth_of, fields_of
from dmlx.optimize.lanes import aligned_empty

_SECONDS_PER_NODE_AND_POINT = 2e-10


class TreeExplainer:
    """Explains a boosted model's raw scores, or the mean of a forest's outputs or, if `hard`, of its votes."""

    def __init__(self, model: BinnedModel, origins: Origins, hard: bool = False) -> None:
        if not all(len(tree.leaf_weights) for tree in model.trees_):
            raise DmlxError(
                f"Cannot explain this {type(model).__name__}: an earlier version of dmlx saved it without the training "
                "weight of its trees' nodes, which SHAP values need. Fit it again."
            )
        binner = model._binner
        is_used = np.zeros(len(binner.columns), bool)
        for tree in model.trees_:
            kinds, features, _, _ = fields_of(tree.nodes)
            is_used[features[kinds != LEAF]] = True
        is_used[0] |= not is_used.any()  # a binner needs a feature
        self._model = model
        self._hard = hard
        self._binner = binner.select(np.flatnonzero(is_used))
        self._players = Players([column.name for column in self._binner.columns], origins.with_generated(model))
        lines = np.cumsum(is_used, dtype=np.int64) - 1
        self._features = FeatureMap(lines, self._players.of_features[lines])
        self._depths = [depth_of(tree) for tree in model.trees_]

    def _quadrature(self, depth: int) -> tuple[np.ndarray, np.ndarray]:
        return quadrature(min(depth, len(self._players)))

    @property
    def seconds_per_row(self) -> float:
        pairs = zip(self._model.trees_, self._depths, strict=True)
        n_visits = sum(len(tree.nodes) * (1 + len(self._quadrature(depth)[0])) for tree, depth in pairs)
        return _SECONDS_PER_NODE_AND_POINT * n_visits / getattr(self._model, "_trees_per_round", 1)

    def __call__(self, rows: pa.Table, output: int) -> Attribution:
        model = self._model
        bins = self._tiles(rows)
        totals = aligned_empty((len(bins), len(self._players), TILE_ROWS))
        totals[:] = 0
        path = TreePath.allocate(max(self._depths), len(self._players))
        nodes = NodeValues(*np.empty((2, max(len(tree.nodes) for tree in model.trees_))))
        base = 0.0
        for tree, depth in zip(model.trees_, self._depths, strict=True):
            mean, has_output = fill_node_values(tree, output, self._hard, nodes)
            base += mean
            points, weights = self._quadrature(depth)
            for first in range(0, len(points) if has_output else 0, MAX_POINTS):
                some = slice(first, first + MAX_POINTS)
                add_tree_shap(tree, nodes, self._features, points[some], weights[some], bins, path, totals)
        by_player = totals.transpose(1, 0, 2).reshape(len(self._players), -1)
        values = self._players.by_column(by_player[:, : len(rows)])
        if isinstance(model, BoostedModel):
            return Attribution(base + model.baseline_[output], values)
        return Attribution(base / len(model.trees_), values / len(model.trees_))

    def _tiles(self, rows: pa.Table) -> np.ndarray:
        """Return the bins of the features in use, as uint16 (tiles, features, rows). The last tile is padded."""
        layout = self._binner.layout
        binned = self._binner(self._model._feature_rows(rows))
        bins = np.zeros((len(rows) + -len(rows) % TILE_ROWS, len(layout.offset)), np.uint16)
        bins[: len(rows)] = (
            binned[:, layout.offset + 1].astype(np.uint16) << 8 | binned[:, layout.offset]
        ) & layout.mask
        return np.ascontiguousarray(bins.reshape(-1, TILE_ROWS, bins.shape[1]).transpose(0, 2, 1))

"""Finding the rows of some of a crown's nodes in a shard. They start from the root each time, so nothing is kept."""

from typing import NamedTuple

import numpy as np

from dmlx.jit import kernel
from dmlx.models.trees.grower import Workspace, draw_samples, part_samples
from dmlx.models.trees.histogram import BinnedRows
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.training import TrainingRows, TreeParams


class Route(NamedTuple):
    """The splits of tree `number` that lead to some of its nodes."""

    number: int | None  # None takes every row once
    nodes: np.ndarray  # NODE, each after its parent
    sets: np.ndarray
    targets: np.ndarray  # int64: places in `nodes`


def follow(route: Route, shard: TrainingRows, params: TreeParams, space: Workspace) -> tuple[np.ndarray, np.ndarray]:
    """Sort the tree's samples among the shard's rows into `space.samples`.

    Returns the targets as nodes that own ranges of those, and each row's bootstrap count.
    """
    rows, nodes = shard.binned, route.nodes.copy()
    if route.number is None:
        counts = np.ones(len(rows.bins), np.uint8)
    else:
        counts = params.bootstrap.counts_of(route.number, shard)
    nodes["stop"][0] = draw_samples(rows, counts, space.samples)
    _deal(rows, params.layout, route.sets, nodes, space)
    return nodes[route.targets], counts


@kernel(writes=("nodes", "space"))
def _deal(rows: BinnedRows, layout: BinLayout, sets: np.ndarray, nodes: np.ndarray, space: Workspace) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        if node["left"]:
            left, right = nodes[node["left"]], nodes[node["left"] + 1]
            left["start"], right["stop"] = node["start"], node["stop"]
            left["stop"] = right["start"] = part_samples(rows, layout, node, sets, space)

"""Which of a shard's samples are in which node of a forest's tree that grows a level at a time.

A pass serves many trees, each with a resample of its own, so a shard keeps nothing. `route_samples` starts from the
root, and orders the samples as the depth-first kernel does, whose histogram code then counts them.
"""

import numpy as np

from dmlx.jit import kernel
from dmlx.models.trees.grower import Workspace, draw_samples, partition_samples
from dmlx.models.trees.histogram import BinnedRows
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.levelwise import Splits


def route_samples(
    rows: BinnedRows, counts: np.ndarray, splits: Splits, layout: BinLayout, space: Workspace
) -> np.ndarray:
    """Order the drawn rows by node in `space.samples`, and return the nodes with the start and stop of theirs."""
    nodes = splits.nodes.copy()
    nodes["stop"][0] = draw_samples(rows, counts, space.samples)
    _route_samples(rows, layout, splits.sets, nodes, space)
    return nodes


@kernel(writes=("nodes", "space"))
def _route_samples(rows: BinnedRows, layout: BinLayout, sets: np.ndarray, nodes: np.ndarray, space: Workspace) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        if node["left"]:
            left = nodes[node["left"]]
            right = nodes[node["left"] + 1]
            left["start"] = node["start"]
            left["stop"] = right["start"] = partition_samples(rows, layout, node, sets, space)
            right["stop"] = node["stop"]

"""A wave of subtrees: each shard packs its rows of some nodes, and a task for each few nodes grows them to the end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.engine.caching import reserve
from dmlx.models.trees.freezing import FrozenTree
from dmlx.models.trees.histogram import MAX_ROWS, BinnedRows
from dmlx.models.trees.spread.routing import Route, follow
from dmlx.models.trees.training import TrainingRows, TreeParams, grow_tree, join_binned


class Root(NamedTuple):
    """Of a subtree."""

    key: int
    depth: int


class _Parcel(NamedTuple):
    """One shard's rows of one subtree."""

    rows: BinnedRows
    counts: np.ndarray


@dataclass(frozen=True)
class _Bundle:
    """What one shard sends to one task. Dask would size a plain list by a sample of its items."""

    parcels: list[_Parcel]

    def __sizeof__(self) -> int:
        return sum(array.nbytes for rows, counts in self.parcels for array in (*rows, counts))


def grow_wave(
    shards: engine.Blocks, routes: Sequence[Route], tasks: Sequence[Sequence[Root]], params: TreeParams, n_bytes: int
) -> list[FrozenTree]:
    """The subtrees of the routes' targets, which are the roots in `tasks`, in order. Their rows take `n_bytes`."""
    packed = shards.map(_pack, engine.broadcast("tree-routes", routes), list(map(len, tasks)), params)
    received = packed.map(reserve(n_bytes)).shuffle("tree-rows", len(tasks), max_blocks=1)
    make = engine.stage("tree-subtrees")
    nodes = [
        make(_grow, run.produce, run.args, own, params) for run, own in zip(received.partitions, tasks, strict=True)
    ]
    return [frozen for own in engine.compute(nodes) for frozen in own]


def _pack(shard: TrainingRows, routes: Sequence[Route], sizes: list[int], params: TreeParams) -> list[_Bundle]:
    rows, parcels = shard.binned, []
    space = params.to_depth(0).workspace(len(rows.bins))
    for route in routes:
        targets, counts = follow(route, shard, params, space)
        for start, stop in targets[["start", "stop"]].tolist():
            own = space.samples[start:stop] & MAX_ROWS
            parcels.append(_Parcel(BinnedRows(*(array.take(own, axis=0) for array in rows)), counts.take(own)))
    remaining = iter(parcels)
    return [_Bundle(list(islice(remaining, size))) for size in sizes]


def _grow(
    produce: Callable[..., Iterable[list[_Bundle]]], args: tuple, roots: Sequence[Root], params: TreeParams
) -> list[FrozenTree]:
    (bundles,) = produce(*args)
    by_shard = (bundle.parcels for bundle in bundles)
    return [_grow_one(root, parcels, params) for root, *parcels in zip(roots, *by_shard, strict=True)]


def _grow_one(root: Root, parcels: list[_Parcel], params: TreeParams) -> FrozenTree:
    rows, counts = join_binned(own.rows for own in parcels), np.concatenate([own.counts for own in parcels])
    below = params.to_depth(params.rules.max_depth - root.depth)
    return grow_tree(rows, counts, root.key, below, below.workspace(len(counts)))

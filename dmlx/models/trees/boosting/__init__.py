"""Second-order gradient boosting over histograms.

A round fits a tree to the loss's gradients g and hessians h. A leaf whose rows sum to G and H takes the Newton step
−G / (H + λ), times the learning rate, and a split gains the rise in G² / (H + λ). The sums are integers, so they do not
depend on how the rows are sharded.

`model` has the fit, `defaults` the settings that follow the table, `trials` the choice of the number of rounds, and
`rounds` the loop over them. `grower` fits one tree, whose nodes are in `frontier` and are searched by `splitting`.
The loop runs in the driver or, if there is only one shard, on its worker. The workers' code is `passes` over `shards`,
which keep their `bins` and a `partition` of their rows, and count `histogram`s. `packing` says how sums become
integers, and `transport` how they travel. `constraints` and `monotonic` limit the splits and the leaves.

A tree takes one pass for each level and one for its leaves' values. A level reads each row's bin of one feature, and
all the bins of at most half the rows. Each worker sends about five bytes per bin for half of the level's nodes.
"""

from dmlx.models.trees.boosting.estimators import GradientBoostingClassifier, GradientBoostingRegressor

__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor"]

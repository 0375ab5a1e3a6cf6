"""Second-order gradient boosting over histograms.

A round fits a tree to the loss's gradients g and hessians h. A leaf whose rows sum to G and H takes the Newton step
−G / (H + λ), times the learning rate, and a split gains the rise in G² / (H + λ). The sums are integers, so they do not
depend on how the rows are sharded.

`model` has the loop over rounds, and `grower` fits one tree. Both run in the driver or, if there is only one shard,
on its worker. `shards` is the workers' code, and `histogram` has its main kernel.

A round makes one pass for each level of each tree, and one for the losses. A level reads each row's bin of one feature,
and all the bins of at most half the rows. Each shard sends 24 bytes per bin for half of the level's nodes.
"""

from dmlx.models.trees.boosting.estimators import GradientBoostingClassifier, GradientBoostingRegressor

__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor"]

"""Second-order gradient boosting over histograms.

A round fits a tree to the loss's gradients g and hessians h. A leaf takes the Newton step −G / (H + λ), times the
learning rate, and a split gains the rise in G² / (H + λ). Every sum is in fixed point, so no plan can change it.

A fit is a chain of steps, one for each level of a tree. In a step, every shard of rows answers a request (`working`),
and the merged answers give the next request (`leading`). A step reads each row's bin of one feature, and all bins of
at most half the rows. It sends 24 bytes a bin for half the level's nodes. `placing` makes the shards, and
`plans` the graphs.
"""

from dmlx.models.trees.boosting.estimators import GradientBoostingClassifier, GradientBoostingRegressor

__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor"]

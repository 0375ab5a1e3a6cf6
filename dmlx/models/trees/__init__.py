"""Decision trees, forests and gradient boosting, grown over binned columns.

- Rows: `binning` chooses the bins, `layout` packs them, and `fixed_point` turns weights and targets into integers.
- Splits: `histogram` sums a node's rows by bin, and `splitting` finds the best split of a histogram.
  Both use `vectors`, and `sparse_columns` spares the first the rows that are zero.
- Growth: `grower` grows a tree depth first from rows in memory. `levelwise` grows trees over shards, a level at a time,
  for `boosting` and for the data-parallel forest in `spread`. `partition` keeps track of the rows of their nodes.
- Results: `freezing` makes the `tree` that a model stores, `predictor` walks it, and `display` shows it.
- Prediction: `compiled` takes all of a model's trees at once, and `tiles` tests their nodes for many rows.
- Models: `decision_tree`, `forest` and `boosting`, on the base classes in `estimator`. `plans` runs a forest's fit.
"""

"""Linear models and SVMs: the estimators that state a problem for the solvers of `dmlx.optimize`."""

"""Linear and margin models: one set of losses, one set of solvers, and the estimators that combine them."""

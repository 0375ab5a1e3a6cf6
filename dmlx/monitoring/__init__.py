"""Watching a saved model: changes in its input columns, its scores on new labels, and its form for MLflow."""

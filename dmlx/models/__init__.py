"""Estimators by family, and what they share: the base classes, prediction and pipelines."""

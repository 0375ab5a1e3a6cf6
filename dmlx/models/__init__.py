"""Estimators by family, their common base, and the model file."""

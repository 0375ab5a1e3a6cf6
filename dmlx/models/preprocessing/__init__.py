"""Transformers: derived columns, scaling, imputing and one-hot encoding."""

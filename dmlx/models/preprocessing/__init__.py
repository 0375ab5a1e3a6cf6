"""Transformers: derived columns, scaling, imputing, and one-hot and target encoding."""

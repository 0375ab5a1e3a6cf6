"""Automatic choice of a model: a fixed portfolio of candidates, blended by their out-of-fold predictions."""

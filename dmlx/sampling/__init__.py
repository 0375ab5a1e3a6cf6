"""Randomness as a function of (seed, purpose, member, position): streams, bootstrap counts and folds."""

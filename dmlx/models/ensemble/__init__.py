"""Ensembles of any model: bagging, AdaBoost and one-vs-rest."""

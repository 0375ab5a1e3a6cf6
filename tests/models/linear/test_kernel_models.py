"""Kernel ridge and kernel logistic regression. Where every row is a landmark, they are the exact models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge

import dmlx

RNG = np.random.default_rng(0)
X, UNSEEN = RNG.normal(size=(2, 80, 3))
AMOUNTS = 1000 + 50 * np.sin(2 * X[:, 0]) + 5 * RNG.normal(size=80)
WEIGHTS = RNG.uniform(0.5, 2, 80)
FEATURES = Nystroem(gamma=0.4, n_components=80, random_state=0).fit(X).transform


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
def test_kernel_ridge_is_ridge_on_the_kernels_features(solver):
    ours = dmlx.KernelRidge(0.3, gamma=0.4, standardize=False, solver=solver, tol=1e-12).fit(X, AMOUNTS, WEIGHTS)
    theirs = Ridge(0.3).fit(FEATURES(X), AMOUNTS, WEIGHTS)
    assert_allclose(ours.predict(UNSEEN), theirs.predict(FEATURES(UNSEEN)), atol=0.01)


@pytest.mark.parametrize("edges", [[1000], [980, 1020]])
def test_the_log_loss_gives_the_probabilities_of_logistic_regression(edges):
    labels = np.digitize(AMOUNTS, edges)
    ours = dmlx.KernelSVC(C=3, gamma=0.4, standardize=False, loss="log_loss", tol=1e-12).fit(X, labels)
    theirs = LogisticRegression(C=3, tol=1e-10).fit(FEATURES(X), labels)
    assert_allclose(ours.predict_proba(UNSEEN), theirs.predict_proba(FEATURES(UNSEEN)), atol=1e-4)

"""The Tweedie deviances, against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as peer

import dmlx

RNG = np.random.default_rng(0)
PREDICTED = RNG.gamma(5, 100, 300)
AMOUNTS = PREDICTED * RNG.gamma(3, 1 / 3, 300)
WEIGHTS = RNG.integers(0, 3, 300)


@pytest.mark.parametrize("power", [0, 1, 1.4, 2, 3])
@pytest.mark.parametrize("name", ["mean_tweedie_deviance", "d2_tweedie_score"])
def test_equal_scikit_learn(name, power):
    truth = AMOUNTS if power >= 2 else AMOUNTS * (AMOUNTS > 200)
    ours, theirs = (
        getattr(m, name)(truth, PREDICTED, power=power, sample_weight=WEIGHTS) for m in (dmlx.metrics, peer)
    )
    assert_allclose(ours, theirs, rtol=1e-11)


def test_scores_have_intervals():
    X = np.log(PREDICTED)[:, None]
    model = dmlx.GammaRegressor().fit(X, AMOUNTS)
    predicted = model.predict(X)
    expected = {
        "mean_poisson_deviance": peer.mean_poisson_deviance(AMOUNTS, predicted),
        "neg_mean_gamma_deviance": -peer.mean_gamma_deviance(AMOUNTS, predicted),
        "mean_tweedie_deviance@1.2": peer.mean_tweedie_deviance(AMOUNTS, predicted, power=1.2),
        "d2_tweedie_score": peer.d2_tweedie_score(AMOUNTS, predicted, power=1.5),
    }
    summary = dmlx.evaluate(model, X, AMOUNTS, scoring=list(expected), n_resamples=100).summary
    assert_allclose(summary["score"], list(expected.values()))
    assert (summary["low"] < summary["score"]).all() and (summary["score"] < summary["high"]).all()


def test_values_outside_the_domain_are_refused_unless_they_have_no_weight():
    with pytest.raises(dmlx.DmlxError, match="Poisson deviance needs predictions above 0, but one is -1"):
        dmlx.metrics.mean_poisson_deviance([1, 2], [1, -1])
    with pytest.raises(dmlx.DmlxError, match="Gamma deviance needs targets above 0"):
        dmlx.metrics.mean_gamma_deviance([0, 2], [1, 1])
    assert dmlx.metrics.mean_gamma_deviance([0, 1], [-1, 1], sample_weight=[0, 1]) == 0

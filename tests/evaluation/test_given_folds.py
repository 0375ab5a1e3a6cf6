"""scikit-learn's splitters, and lists of row positions, as `cv`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn import model_selection as peer

import dmlx

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
Y = (X[:, 0] + RNG.normal(size=60) > 0).astype(int)
GROUPS = RNG.choice(list("abcd"), 60)
MODEL = dmlx.LinearRegression()


@pytest.mark.parametrize(
    "cv",
    [
        peer.KFold(3),
        peer.StratifiedKFold(3, shuffle=True, random_state=4),
        peer.RepeatedKFold(n_splits=2, n_repeats=2, random_state=1),
        peer.GroupKFold(3),
        peer.StratifiedGroupKFold(2),
        peer.LeaveOneGroupOut(),
        peer.TimeSeriesSplit(3, gap=4, test_size=7, max_train_size=20),
        peer.ShuffleSplit(3, test_size=0.2, train_size=0.5, random_state=2),
        peer.PredefinedSplit(np.arange(60) % 3 - 1),
        [(np.arange(30, 55), np.arange(10))],
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_the_scores_equal_scikit_learns(cv):
    groups = GROUPS if "Group" in type(cv).__name__ else None
    ours = dmlx.cross_validate(MODEL, X, Y, cv=cv, groups=groups, scoring="r2", n_resamples=0)
    theirs = peer.cross_val_score(linear_model.LinearRegression(), X, Y, cv=cv, groups=groups)
    assert_allclose(ours.scores["r2"], theirs, atol=1e-8)


def test_a_search_takes_a_generator_of_folds_on_a_lazy_table():
    table = dmlx.as_table(pd.DataFrame(X, columns=["a", "b"]).assign(y=Y)).filter("a > -1")
    rows = table.to_pandas()
    tree = dmlx.DecisionTreeClassifier()
    ours = dmlx.GridSearchCV(tree, {"max_depth": [1, 3]}, cv=peer.KFold(3).split(rows), n_jobs=1).fit(table, "y")
    theirs = peer.GridSearchCV(tree, {"max_depth": [1, 3]}, cv=peer.KFold(3)).fit(rows[["a", "b"]], rows["y"])
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    with pytest.raises(dmlx.DmlxError, match="only once"):
        ours.fit(table, "y")


def test_testing_rows_again_does_not_narrow_the_interval():
    once, often = (
        dmlx.cross_validate(MODEL, X, Y, cv=peer.ShuffleSplit(n_splits, test_size=0.5), scoring="mae").summary
        for n_splits in (1, 16)
    )
    assert (often["high"] - often["low"]).item() == pytest.approx((once["high"] - once["low"]).item(), rel=0.3)


def test_a_splitter_without_a_seed_gets_the_seed_zero():
    unseeded, seeded = (
        dmlx.cross_validate(MODEL, X, Y, cv=peer.KFold(3, shuffle=True, random_state=seed), n_resamples=0).scores
        for seed in (None, 0)
    )
    assert unseeded.equals(seeded)


@pytest.mark.parametrize(
    ("cv", "groups", "words"),
    [
        (peer.KFold(3), GROUPS, "on both sides"),
        (peer.GroupKFold(3), None, "GroupKFold cannot split"),
        (peer.ShuffleSplit(10**9), None, "at most 1,000 folds"),
        ([([0, 1], [1, 2])], None, "both trains and tests on row 1"),
        ([([0, 0], [1])], None, "name a row twice"),
        ([([0, 1], [60])], None, "among the table's 60 rows"),
        (range(3), None, "must be a pair"),
        ("five", None, "cv must be"),
    ],
)
def test_folds_that_cannot_be_used_are_explained(cv, groups, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.cross_validate(MODEL, X, Y, cv=cv, groups=groups)


def test_a_table_too_long_for_row_positions_is_refused(tune):
    tune(max_given_fold_rows=50)
    with pytest.raises(dmlx.DmlxError, match=r"at most 50 rows.*dmlx\.KFold"):
        dmlx.cross_validate(MODEL, X, Y, cv=peer.KFold(3))

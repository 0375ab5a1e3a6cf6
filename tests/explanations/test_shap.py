"""SHAP values, against Shapley's formula over every coalition, and against the scores that they must add up to."""

import math
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx.explanations.attribution import quadrature
from dmlx.models.trees.predictor import find_leaves
from dmlx.models.trees.tree import CATEGORY_SET, LEAF, depth_of, fields_of
from tests.helpers import FEATURES, mixed_table

ROWS = mixed_table(600).to_pandas(date_as_object=False)
X = ROWS[FEATURES]
NEW = mixed_table(70, seed=1).to_pandas(date_as_object=False)[FEATURES]
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(X)) * 0.7
KEPT = Path(__file__).parents[1] / "models" / "format_1"


def explained(model, rows, **options):
    """Return the base values, and the SHAP values as (rows, columns)."""
    frame = dmlx.explain(model, rows, **options).to_pandas()
    return frame["base_value"].to_numpy(), frame.filter(like="shap_").to_numpy()


def total(model, rows, **options):
    base, values = explained(model, rows, **options)
    return base + values.sum(axis=1)


def shapley(worth, n_players):
    """Return the worth of nobody, and the Shapley values of the game ``worth(coalition)``, as (rows, players)."""
    worths = {frozenset(part): worth(part) for k in range(n_players + 1) for part in combinations(range(n_players), k)}
    values = [
        sum(
            (worths[part | {player}] - without) / n_players / math.comb(n_players - 1, len(part))
            for part, without in worths.items()
            if player not in part
        )
        for player in range(n_players)
    ]
    return worths[frozenset()], np.column_stack(values)


def leaf_of_rows(model, tree, frame):
    """Return the node that the predictor finds for each row. Each leaf is given its number as its link."""
    bins = model._binner(model._feature_rows(dmlx.as_table(frame).to_arrow()))
    numbered = np.uint64(LEAF) << np.uint64(62) | np.arange(len(tree.nodes), dtype=np.uint64) << np.uint64(32)
    nodes = np.where(fields_of(tree.nodes)[0] == LEAF, numbered, tree.nodes)
    return bins, fields_of(find_leaves(tree._replace(nodes=nodes), model._binner.layout, bins, np.arange(len(bins))))[3]


def expected_output(model, tree, frame, output):
    """Return the game of a tree: rows follow the splits on known columns, and the training weight elsewhere."""
    bins, _ = leaf_of_rows(model, tree, frame)
    kinds, features, cuts, links = fields_of(tree.nodes)
    leaf_weights = dict(zip(np.flatnonzero(kinds == LEAF), tree.leaf_weights.astype(float), strict=True))
    names = [column.name.split(" ")[0] for column in model._feature_columns]  # "day (weekday)" is made from "day"

    def walk(node, known):
        link = links[node]
        if kinds[node] == LEAF:
            entries = slice(link, link + cuts[node])
            return leaf_weights[node], np.full(len(frame), tree.values[entries][tree.outputs[entries] == output].sum())
        left_weight, left = walk(node + 1, known)
        right_weight, right = walk(tree.sets[link] if kinds[node] == CATEGORY_SET else link, known)
        weight = left_weight + right_weight
        if model.input_columns.index(names[features[node]]) not in known:
            return weight, (left_weight * left + right_weight * right) / weight
        bin_ = bins[:, model._binner.layout.offset[features[node]]].astype(int)
        if kinds[node] == CATEGORY_SET:
            assert tree.sets[link + 1] == 0  # a bit set of one word
            return weight, np.where(int(tree.sets[link + 2]) >> bin_ & 1, right, left)
        return weight, np.where(np.where(bin_ == 0, kinds[node] == 1, bin_ > cuts[node]), right, left)

    return lambda known: walk(0, known)[1]


@pytest.mark.parametrize(
    ("model", "target", "label"),
    [
        (dmlx.DecisionTreeRegressor(max_leaf_nodes=40), "amount", None),
        (dmlx.RandomForestClassifier(3, max_depth=5), "label", "mid"),
        (dmlx.ExtraTreesRegressor(3, max_depth=5), "amount", None),
        (dmlx.GradientBoostingClassifier(4, max_depth=4, subsample=0.7), "flag", None),
        (dmlx.GradientBoostingClassifier(2, max_depth=3, multi_strategy="one_output_per_tree"), "label", "low"),
        (dmlx.GradientBoostingClassifier(3, max_depth=4, multi_strategy="multi_output_tree"), "label", "mid"),
    ],
)
def test_trees_give_the_shapley_values_of_the_users_columns(model, target, label):
    model.fit(X, ROWS[target], WEIGHTS)
    assert (
        any((fields_of(tree.nodes)[0] == CATEGORY_SET).any() for tree in model.trees_) and NEW.isna().any().sum() == 2
    )
    output = 0 if label is None else model.classes_.tolist().index(label)
    games = [expected_output(model, tree, NEW, output) for tree in model.trees_]

    def worth(known):
        outputs = [game(known) for game in games]
        return model.baseline_[output] + sum(outputs) if hasattr(model, "baseline_") else np.mean(outputs, axis=0)

    for ours, expected in zip(explained(model, NEW, pos_label=label), shapley(worth, len(FEATURES)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    "model",
    [
        dmlx.DecisionTreeRegressor(max_depth=5),
        dmlx.GradientBoostingRegressor(2),
        dmlx.GradientBoostingRegressor(2, loss="absolute_error"),
    ],
)
def test_a_leaf_has_the_share_of_the_training_weight_that_reaches_it(model, weights):
    for tree in model.fit(X, ROWS["amount"], weights).trees_:
        reached = np.bincount(leaf_of_rows(model, tree, X)[1], weights, len(tree.nodes))
        np.testing.assert_allclose(tree.leaf_weights, reached[fields_of(tree.nodes)[0] == LEAF] / reached.sum(), 1e-6)


@pytest.mark.slow
def test_a_linear_model_gives_the_shapley_values_over_its_training_rows():
    model = dmlx.LogisticRegression().fit(X, ROWS["label"], WEIGHTS)
    rows = NEW[NEW.isna().any(axis=1)][:4]

    def worth(known):
        mixed = pd.concat([X] * len(rows), ignore_index=True)
        for column in known:
            mixed[FEATURES[column]] = rows[FEATURES[column]].repeat(len(X)).array
        return np.average(model.decision_function(mixed)[:, 1].reshape(len(rows), -1), axis=1, weights=WEIGHTS)

    for ours, expected in zip(explained(model, rows, pos_label="low"), shapley(worth, len(FEATURES)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-9)


def test_a_kernel_model_gives_the_shapley_values_over_independent_columns():
    columns = ["size", "age", "colour"]
    train = X[columns].dropna()[:9]
    model = dmlx.KernelRidge(alpha=0.01).fit(train, ROWS["amount"][train.index])
    background = pd.DataFrame(product(*(train[name] for name in columns)), columns=columns)
    rows = train[:3].assign(size=[np.nan, 0.2, -1.0], age=40)

    def worth(known):
        given = [{columns[column]: row[column] for column in known} for row in rows.itertuples(index=False)]
        return np.array([model.predict(background.assign(**values)).mean() for values in given])

    for ours, expected in zip(explained(model, rows), shapley(worth, 3), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-9)


def classifiers():
    return [
        ("boosting", dmlx.GradientBoostingClassifier(5)),
        ("linear", make_pipeline(dmlx.StandardScaler(), dmlx.LogisticRegression())),
        ("forest", dmlx.ExtraTreesClassifier(3)),
        ("kernel", dmlx.KernelSVC(loss="log_loss", n_components=20)),
    ]


POISSON = dmlx.GradientBoostingRegressor(5, loss="poisson")
DERIVE = dmlx.Derive({"older": "age + 1", "both": "older * size"}, drop=["age"])
CASES = {
    "tree": (dmlx.DecisionTreeClassifier(), "probability"),
    "hard forest": (dmlx.RandomForestClassifier(4, min_samples_leaf=5, voting="hard"), "share of the votes"),
    "boosting": (dmlx.GradientBoostingClassifier(6, max_depth=10, min_samples_leaf=1), "log-odds"),
    "svm": (dmlx.LinearSVC(fit_intercept=False), "decision function"),
    "bagged trees": (dmlx.BaggingClassifier(n_estimators=3, max_features=3), "probability"),
    "bagged votes": (
        dmlx.BaggingClassifier(dmlx.DecisionTreeClassifier(max_depth=3), 3, voting="hard"),
        "share of the votes",
    ),
    "bagged on few rows": (dmlx.BaggingClassifier(dmlx.LogisticRegression(), 6, max_samples=2), "probability"),
    "voting": (dmlx.VotingClassifier(classifiers(), voting="soft", weights=[3, 1, 2, 1]), "probability"),
    "automatic": (dmlx.AutoClassifier("fast", max_candidates=2, cv=2, n_resamples=0), "probability"),
    "search": (dmlx.GridSearchCV(dmlx.LogisticRegression(), {"C": [0.1, 1]}, cv=2), "log-odds"),
    "pipeline": (make_pipeline(DERIVE, dmlx.OneHotEncoder(), dmlx.GradientBoostingClassifier(3)), "log-odds"),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["flag", "label"])
@pytest.mark.parametrize("name", CASES)
def test_a_classifiers_values_add_up_to_its_raw_score(name, target):
    model, scale = CASES[name]
    model.fit(X, ROWS[target])
    scores = model.decision_function(NEW) if scale in ("log-odds", "decision function") else model.predict_proba(NEW)
    scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
    for label, expected in zip(model.classes_, scores.T, strict=True):
        np.testing.assert_allclose(total(model, NEW, pos_label=label), expected, rtol=0, atol=1e-9)
    np.testing.assert_allclose(total(model, NEW), scores[:, 1] if target == "flag" else scores.max(axis=1), atol=1e-9)
    if target == "label":
        assert dmlx.explain(model, NEW).to_pandas()["explained_class"].tolist() == model.predict(NEW).tolist()
    together = explained(model, NEW)[1]
    for rows in (slice(0, 1), slice(66, 69), slice(0, 0)):
        assert explained(model, NEW[rows])[1].tobytes() == together[rows].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "scale"),
    [
        (dmlx.RandomForestRegressor(3), "prediction"),
        (dmlx.LinearRegression(), "prediction"),
        (POISSON, "logarithm of the prediction"),
        (dmlx.GammaRegressor(), "logarithm of the prediction"),
        (dmlx.ConformalRegressor(dmlx.LinearRegression(), cv=2), "prediction"),
        (dmlx.BaggingRegressor(POISSON, 2), "prediction"),
        (dmlx.VotingRegressor([("a", POISSON), ("b", dmlx.KernelRidge(n_components=30))]), "prediction"),
        (dmlx.AutoRegressor("fast", cv=2, n_resamples=0), "prediction"),
        (dmlx.LambdaMART(4), "score"),
        (dmlx.PointwiseRanker(dmlx.LinearRegression()), "prediction"),
    ],
)
def test_other_models_values_add_up_to_their_raw_score(model, scale):
    is_ranker = isinstance(model, dmlx.LambdaMART | dmlx.PointwiseRanker)
    model.fit(X, ROWS["amount"] // 40 if is_ranker else ROWS["amount"], groups=ROWS["group"] if is_ranker else None)
    predictions = model.predict(NEW)
    expected = np.log(predictions) if scale.startswith("log") else predictions
    np.testing.assert_allclose(total(model, NEW), expected, rtol=0, atol=1e-9)


def test_a_blend_rescales_log_odds_in_proportion():
    member = dmlx.LogisticRegression().fit(X, ROWS["flag"])
    blend = dmlx.VotingClassifier([("only", member)], voting="soft").fit(X, ROWS["flag"])
    base, log_odds = explained(member, NEW)
    slopes = (member.predict_proba(NEW)[:, 1] - expit(base)) / log_odds.sum(axis=1)
    np.testing.assert_allclose(explained(blend, NEW)[1], log_odds * slopes[:, None], atol=1e-12)


@pytest.mark.parametrize(
    "model",
    [dmlx.PoissonRegressor(offset="exposure"), dmlx.GradientBoostingRegressor(3, loss="poisson", offset="exposure")],
)
@pytest.mark.slow
def test_an_offset_is_its_own_value(model):
    rows = X.assign(exposure=np.log(WEIGHTS + 1))
    model.fit(rows, ROWS["amount"])
    np.testing.assert_array_equal(dmlx.explain(model, rows).to_pandas()["shap_exposure"], rows["exposure"])
    np.testing.assert_allclose(total(model, rows), np.log(model.predict(rows)), rtol=0, atol=1e-9)
    blend = dmlx.VotingRegressor([("only", model)]).fit(rows, ROWS["amount"])
    np.testing.assert_allclose(total(blend, rows), blend.predict(rows), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_threshold_and_a_calibration_leave_the_inner_models_values():
    inner = dmlx.LogisticRegression()
    calibrated = dmlx.CalibratedClassifierCV(inner, cv=2)
    model = dmlx.FixedThresholdClassifier(calibrated, threshold=0.3).fit(X, ROWS["flag"])
    np.testing.assert_allclose(total(model, NEW), inner.fit(X, ROWS["flag"]).decision_function(NEW), atol=1e-9)
    with pytest.raises(dmlx.DmlxError, match="a blend of a CalibratedClassifierCV"):
        dmlx.explain(dmlx.VotingClassifier([("only", calibrated)], voting="soft").fit(X, ROWS["flag"]), NEW)


def test_a_very_deep_tree_over_many_columns():
    """Each split peels off one row, so a row that has none of the columns reaches the deepest leaf."""
    rows = np.eye(301, 300)
    model = dmlx.DecisionTreeRegressor().fit(rows, np.append(1 + np.arange(300) / 1e5, 0), [1] * 300 + [3000])
    assert depth_of(model.trees_[0]) == 300 and len(quadrature(300)[0]) < 150
    new = np.vstack([rows[::30], np.random.default_rng(0).random((9, 300)) < 0.3])
    np.testing.assert_allclose(total(model, new), model.predict(new), rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("model", [dmlx.LogisticRegression(), dmlx.GradientBoostingClassifier(5)])
def test_text_and_embeddings_are_one_column_each(model):
    rng = np.random.default_rng(0)
    words = rng.choice([f"wört{number}" for number in range(50)], (len(X), 6))
    review = [" ".join([*row, "good" if flag else "bad"]) for row, flag in zip(words, ROWS["flag"], strict=True)]
    rows = pa.table({"review": review, "vector": list(rng.random((len(X), 3))), "flag": ROWS["flag"]})
    model.set_params(text_features=["review"]).fit(rows, "flag")
    frame = dmlx.explain(model, rows, keep="flag").to_pandas()
    assert list(frame) == ["flag", "base_value", "shap_review", "shap_vector"]
    assert ((frame["shap_review"] > 0) == frame["flag"]).all()
    np.testing.assert_allclose(total(model, rows), model.decision_function(rows), atol=1e-9)


def test_a_pipelines_features_are_traced_to_the_users_columns():
    rows = X[["age", "colour", "member"]].dropna()
    target = ROWS["amount"][rows.index]
    steps = [dmlx.Derive({"age": "age * 2"}), dmlx.OneHotEncoder(), dmlx.StandardScaler(), dmlx.LinearRegression()]
    pipeline = dmlx.explain(make_pipeline(*steps).fit(rows, target), rows).to_pandas()
    plain = dmlx.explain(dmlx.LinearRegression().fit(rows, target), rows).to_pandas()
    pd.testing.assert_frame_equal(pipeline[plain.columns], plain, atol=1e-6)

    summed = make_pipeline(dmlx.Derive({"sum": "a + b"}, drop=["a", "b"]), dmlx.LinearRegression())
    rows = pd.DataFrame({"a": [0, 2], "b": [0, 6]})
    np.testing.assert_allclose(explained(summed.fit(rows, [0, 8]), rows)[1], [[-2, -2], [2, 2]])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_arrays_and_models_without_a_split(form):
    rows = form(np.eye(6))
    pipeline = make_pipeline(dmlx.StandardScaler(), dmlx.DecisionTreeRegressor()).fit(np.eye(6), np.arange(6.0))
    np.testing.assert_allclose(total(pipeline, rows), np.arange(6), atol=1e-12)
    constant = dmlx.explain(dmlx.DecisionTreeRegressor().fit(rows, np.full(6, 3.0)), rows).to_pandas()
    assert constant.iloc[0].to_dict() == {"base_value": 3.0} | {f"shap_x{column}": 0.0 for column in range(6)}


def test_a_lazy_explanation_keeps_the_model_as_it_was():
    model = dmlx.DecisionTreeRegressor().fit(X, ROWS["amount"])
    expected = model.predict(NEW)
    lazy = dmlx.explain(model, NEW)
    model.fit(X, -ROWS["amount"])
    np.testing.assert_allclose(lazy.to_pandas().sum(axis=1), expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dmlx.KNeighborsRegressor(), "Cannot explain a KNeighborsRegressor"),
        (dmlx.KernelRidge(kernel="poly", n_components=5), "KernelRidge with a polynomial kernel"),
        (dmlx.VotingRegressor([("a", Ridge())]), "Cannot explain a Ridge"),
        (dmlx.VotingClassifier([("a", dmlx.LogisticRegression())]), "hard vote of a LogisticRegression"),
        (dmlx.StandardScaler(), "Cannot explain a StandardScaler"),
        (Ridge(), "Cannot explain a sklearn"),
    ],
)
def test_other_models_are_refused_by_name(model, message):
    with pytest.raises(dmlx.DmlxError, match=message):
        dmlx.explain(model.fit(X[["age"]], ROWS["flag"].astype(int)), NEW)


@pytest.mark.parametrize("name", ["RandomForestRegressor", "GradientBoostingClassifier"])
def test_trees_of_format_1_are_refused_with_the_reason(name):
    with pytest.raises(dmlx.DmlxError, match="an earlier version of dmlx saved it without the training weight"):
        dmlx.explain(dmlx.load(KEPT / f"{name}.dmlx"), KEPT / f"{name}.parquet")


@pytest.mark.parametrize("name", ["LinearRegression", "LogisticRegression", "BaggingRegressor-of-pipelines"])
def test_linear_models_of_format_1_are_explained(name):
    model = dmlx.load(KEPT / f"{name}.dmlx")
    rows = pd.read_parquet(KEPT / f"{name}.parquet")
    scores = model.decision_function(rows).max(axis=1) if name == "LogisticRegression" else model.predict(rows)
    np.testing.assert_allclose(total(model, rows), scores, rtol=0, atol=1e-9)


def test_bad_arguments():
    model = dmlx.DecisionTreeRegressor(max_depth=1).fit(X, ROWS["amount"])
    with pytest.raises(dmlx.DmlxError, match="is no classifier"):
        dmlx.explain(model, NEW, pos_label=1)
    with pytest.raises(dmlx.DmlxError, match="needs the column 'age'"):
        dmlx.explain(model, NEW.drop(columns="age"))
    with pytest.raises(dmlx.DmlxError, match="Cannot keep the column 'base_value'"):
        dmlx.explain(model, NEW.assign(base_value=1), keep="base_value")


def test_a_threshold_is_explained_for_its_positive_class():
    labels = np.where(ROWS["flag"], "stay", "churn")
    model = dmlx.FixedThresholdClassifier(dmlx.LogisticRegression(), pos_label="churn").fit(X, labels)
    totals = dmlx.explain(model, NEW).to_pandas().sum(axis=1)
    np.testing.assert_allclose(expit(totals), model.predict_proba(NEW)[:, 0])

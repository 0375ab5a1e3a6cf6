"""Free text: its recognition, its terms against scikit-learn's, and what linear models and trees make of them."""

import pickle
import uuid
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss, roc_auc_score

import dmlx
from dmlx.data import tfidf
from dmlx.data.columns import Column
from dmlx.data.dataset import Inputs
from dmlx.data.tokens import token_batches
from dmlx.models.features.planning import plan_features
from dmlx.models.features.request import FeatureRequest
from dmlx.pipeline.advice.draft import draft

WORDS = np.array([f"w{number}" for number in range(400)])
EFFECTS = np.random.default_rng(0).normal(size=len(WORDS)) / 3


def reviews(n_rows=600, seed=0):
    """The target `y` follows the words of `review` and the number `x`. The words of `noise` say nothing."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(10, 10 + len(WORDS))
    codes, noise = rng.choice(len(WORDS), (2, n_rows, 12), p=shares / shares.sum())
    x = rng.normal(size=n_rows)
    y = EFFECTS[codes].sum(axis=1) + x + 0.3 * rng.normal(size=n_rows)
    texts = {"review": list(map(" ".join, WORDS[codes])), "noise": list(map(" ".join, WORDS[noise]))}
    return pd.DataFrame(texts | {"x": x, "shop": rng.choice(list("abc"), n_rows), "y": y})


def words_of(*texts):
    words = [[] for _ in texts]
    (tokens,) = token_batches(pa.chunked_array([["first"], texts], pa.string())[1:])
    for row, word in zip(tokens.rows, tokens.words.take(tokens.codes).to_pylist(), strict=True):
        words[row].append(word)
    return words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't  BUY:it,\t2x!", "don t buy : it 2x !"),
        ("Caf\u00e9 CAFE\u0301\u00a0\ufb01n\u2014\uff21", "café café fin \u2014 a"),
        ("Очень ХОРОШО", "очень хорошо"),
        ("ΛΟΓΟΣ λογος", "λογοσ λογοσ"),
        ("مَرحبا، عالم", "مَرحبا ، عالم"),
        ("हिन्दी भाषा।", "हिन्दी भाषा ।"),
        ("很好用。iPhoneです", "很 好 用 。 iphone で す"),
        ("ดีมาก", "ดี ม า ก"),
        ("it\u2019s\uff0cok😀😀", "it s ok 😀 😀"),
    ],
)
def test_words_in_any_script(text, words):
    assert words_of(text) == [words.split()]
    assert words_of(None, text, "", "é", " ... ") == [["(empty)"], words.split(), ["(empty)"], ["é"], ["(empty)"]]


def test_terms_equal_those_of_scikit_learn(tune):
    tune(max_block_rows=128)
    rows = reviews()
    vocabulary = tfidf.fit_vocabulary(dmlx.as_table(rows), Column("review", "text"), None, 10**6)
    peer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(rows["review"])
    assert vocabulary.terms.to_pylist() == peer.get_feature_names_out().tolist()
    for new in (reviews(seed=1)["review"].tolist(), ["w1 w0 w0 unknown"], ["unknown"]):
        matrix = vocabulary.matrix(pa.table({"review": new}))
        np.testing.assert_allclose(matrix.toarray(), peer.transform(new).toarray(), atol=1e-14)


def test_a_bounded_count_keeps_the_commonest_terms_of_rows_that_have_weight(tune, monkeypatch):
    tune(max_block_rows=64)
    rows = reviews().assign(weight=np.arange(600) % 2)
    rows.loc[::2, "review"] = "ignored"
    column = Column("review", "text")
    exact = tfidf.fit_vocabulary(dmlx.as_table(rows[1::2]), column, None, 20)
    monkeypatch.setattr(tfidf, "_MAX_COUNTED_TERMS", 400)
    bounded = tfidf.fit_vocabulary(dmlx.as_table(rows), column, "weight", 20)
    assert (len(bounded), bounded.terms) == (20, exact.terms)


def test_text_is_told_from_ids_and_categories():
    rng = np.random.default_rng(0)
    texts = reviews(4000)["review"]
    columns = {
        "text": texts,
        "late_text": texts.where(texts.index >= 3000),
        "mostly_blank": texts.where(texts.index % 10 == 0, ""),
        "chinese": ["".join(map(chr, codes)) for codes in rng.integers(0x4E00, 0x5000, (4000, 8))],
        "uuid": [str(uuid.UUID(bytes=rng.bytes(16))) for _ in texts],
        "time": pd.date_range("2020-01-01", periods=4000, freq="h").astype(str),
        "person": [f"Ann{number} Lee" for number in texts.index],
        "long_name": rng.choice(texts[:300], 4000),
        "marked": texts.astype("category"),
        "bytes": [b"\xff a b c " + rng.bytes(4) for _ in texts],
    }
    kinds = dmlx.as_table(pd.DataFrame(columns)).describe()["kind"]
    assert kinds.index[kinds == "text"].tolist() == ["text", "late_text", "mostly_blank", "chinese"]


def test_parameters_override_the_kinds():
    rows = reviews(100)[["review", "shop", "x", "y"]]

    def kinds(**params):
        return dmlx.LinearRegression(**params).fit(rows, "y").feature_kinds_.tolist()

    assert kinds() == ["text", "categorical", "ordered"]
    assert kinds(text_features=["shop", 0]) == ["text", "text", "ordered"]
    assert kinds(text_features=[])[0] == kinds(categorical_features=["review"])[0] == "categorical"
    with pytest.raises(dmlx.DmlxError, match="'x', which is double and not text"):
        kinds(text_features=["x"])


@pytest.mark.slow
def test_coefficients_are_a_ridge_solution_with_one_penalty_for_each_text():
    rows = reviews().rename(columns={"noise": "second"}).assign(second=reviews(seed=1)["review"])
    rows["y"] += reviews(seed=1)["y"]
    model = dmlx.LinearRegression(tol=1e-14).fit(rows, "y")
    effects = model.summary["coefficient"]
    residuals = rows["y"] - model.predict(rows)
    assert abs(residuals @ rows["x"]) < 1e-3
    for name in ("review", "second"):
        peer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        slopes = peer.fit_transform(rows[name]).T @ residuals
        coefficients = effects[[f"{name}: {term}" for term in peer.get_feature_names_out()]]
        penalty = slopes @ coefficients / (coefficients @ coefficients)
        assert 0.01 < penalty < 16
        np.testing.assert_allclose(slopes, penalty * coefficients, atol=1e-4)


def test_useless_text_leaves_least_squares_exact():
    rows = reviews(200)[["noise", "x", "y"]]
    model = dmlx.LinearRegression().fit(rows, "y")
    np.testing.assert_allclose(model.coef_[0], np.polyfit(rows["x"], rows["y"], 1)[0], rtol=1e-6)
    assert model.solver_ == "direct"
    assert np.abs(model.coef_[1:]).max() < 1e-6


def test_a_few_declared_texts_are_enough():
    rows = pd.DataFrame({"text": ["good film", "so good", "bad film", "too bad", None], "y": [1, 1, 0, 0, 0]})
    model = dmlx.LogisticRegression(text_features=["text"]).fit(rows, "y")
    assert model.predict({"text": ["Good", "BAD", "good " * 10**5]}).tolist() == [1, 0, 1]
    assert model.predict_proba(rows[:0]).shape == (0, 2)
    assert model.predict(pd.DataFrame({"text": [np.nan]})).tolist() == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        dmlx.LinearRegression(),
        dmlx.LinearRegression(loss="huber"),
        dmlx.LinearRegression(solver="sgd"),
        dmlx.LinearRegression(fit_intercept=False, alpha=1e-3, l1_ratio=0.5),
        dmlx.GradientBoostingRegressor(40),
        dmlx.RandomForestRegressor(20),
    ],
    ids=repr,
)
def test_text_helps_and_random_text_costs_nothing(model):
    train, test = reviews(1500), reviews(2000, seed=1)

    def error(*dropped):
        with warnings.catch_warnings(action="error"):
            return np.std(test["y"] - model.fit(train.drop(columns=list(dropped)), "y").predict(test))

    without_text = error("review", "noise")
    assert error("review") < 1.01 * without_text
    assert error() < min(0.75 * without_text, 1.01 * error("noise"))


def training_features(rows, text, **roles):
    request = FeatureRequest("boosting", "response", (), (text,), 0)
    return plan_features(Inputs(dmlx.as_table(rows), "y", **roles), request).table.to_pandas()


@pytest.mark.slow
def test_training_scores_of_random_text_show_no_leak():
    rows = reviews()[["noise", "y"]]
    assert abs(training_features(rows, "noise")["noise (score)"].corr(rows["y"])) < 0.15
    copies = rows.loc[rows.index.repeat(4)].reset_index()
    assert training_features(copies.drop(columns="index"), "noise")["noise (score)"].corr(copies["y"]) > 0.8
    assert abs(training_features(copies, "noise", groups="index")["noise (score)"].corr(copies["y"])) < 0.15


def test_in_time_the_first_rows_have_no_score():
    scores = training_features(reviews()[["review", "y"]], "review", in_time=True)["review (score)"]
    assert scores.isna().tolist() == [True] * 120 + [False] * 480


@pytest.mark.slow
def test_trees_get_the_strongest_terms_and_report_by_column():
    rows = reviews(1000)
    has_word = rows["review"].str.contains(r"\bw1\b")
    rows["y"] = np.where(has_word, 2 + 3 * rows["x"], 0.0)
    model = dmlx.GradientBoostingRegressor(50).fit(rows, "y")
    (generator,) = model.generated_.generators
    assert 'review (has "w1")' in generator.names
    assert model.score(rows, "y") > 0.9
    assert model.feature_kinds_.tolist() == ["text", "text", "ordered", "categorical"]
    assert model.feature_importances_[1] == 0 < model.feature_importances_[0]


@pytest.mark.slow
@pytest.mark.parametrize(("n_classes", "n_scores"), [(4, 4), (40, 13)])
def test_many_classes_get_few_scores(n_classes, n_scores):
    rows = reviews(1200)[["noise"]].assign(y=np.arange(1200) % n_classes)
    rows["noise"] += " topic" + rows["y"].astype(str)
    model = dmlx.RandomForestClassifier(10).fit(rows[:1000], "y")
    assert sum(model.generated_.generators[0].model_sizes) == n_scores
    assert model.score(rows[1000:], "y") > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("model", [dmlx.LogisticRegression(), dmlx.GradientBoostingClassifier(5)], ids=repr)
def test_one_model_file_on_any_cluster(model, tune, request, tmp_path):
    tune(max_block_rows=256, max_solver_task_bytes=0)
    rows = reviews().assign(y=lambda rows: rows["y"] > 0)
    dmlx.save(model.fit(rows, "y"), tmp_path / "here.dmlx")
    expected = model.predict_proba(rows)
    assert roc_auc_score(rows["y"], expected[:, 1]) > 0.85
    for copy in (dmlx.load(tmp_path / "here.dmlx"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(rows[7:8]), expected[7:8])
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=77)
    request.getfixturevalue("cluster")
    dmlx.save(model.fit(tmp_path / "rows.parquet", "y"), tmp_path / "there.dmlx")
    assert (tmp_path / "here.dmlx").read_bytes() == (tmp_path / "there.dmlx").read_bytes()


@pytest.mark.slow
def test_damaged_files_and_onnx_are_refused(tmp_path):
    model = dmlx.DecisionTreeRegressor(max_depth=2).fit(reviews(200)[["review", "y"]], "y")
    with pytest.raises(dmlx.DmlxError, match="text scores of column 'review'"):
        dmlx.to_onnx(model, tmp_path / "model.onnx")
    generated = model.generated_
    (scores,) = generated.generators
    vocabulary = scores.vocabulary
    for damage in (
        {"weights": scores.weights[:, 1:]},
        {"model_sizes": [2, -1]},
        {"strongest": np.append(scores.strongest, 10**9), "names": [*scores.names, "another"]},
        {"vocabulary": replace(vocabulary, idf=vocabulary.idf * 0)},
        {"vocabulary": replace(vocabulary, terms=pa.array(range(len(vocabulary))))},
    ):
        model.generated_ = replace(generated, generators=[replace(scores, **damage)])
        dmlx.save(model, tmp_path / "model.dmlx", overwrite=True)
        with pytest.raises(dmlx.DmlxError, match="generated features are malformed"):
            dmlx.load(tmp_path / "model.dmlx")


@pytest.mark.slow
def test_init_keeps_text_and_leaves_out_ids():
    rows = reviews(200)[["review", "y"]].assign(key=[f"k{number}" for number in range(200)])
    assert draft(dmlx.as_table(rows), "y").features == ["review"]


@pytest.mark.slow
def test_food_reviews_score_as_with_scikit_learn(reference_data):
    rows = pd.read_parquet(reference_data / "suite" / "food_reviews.parquet").sample(frac=1, random_state=0)
    test = rows[::5]
    train = rows.drop(test.index)
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    peer = linear_model.LogisticRegression(C=10).fit(terms.fit_transform(train["review"]), train["score"])
    limit = 1.1 * log_loss(test["score"], peer.predict_proba(terms.transform(test["review"])))
    for model in (dmlx.LogisticRegression(), dmlx.GradientBoostingClassifier()):
        assert log_loss(test["score"], model.fit(train, "score").predict_proba(test)) < limit
